"""Records work on tensors as CUDA graphs, and keeps them safe to replay. It knows nothing of transformers."""
