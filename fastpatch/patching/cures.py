"""What a user can do about a reason for not replaying."""

# By a part of the reason.
_CURES = {
    "not on a CUDA GPU": "move it to one",
    "has a hook": "remove the hook",
    "global module hooks": "remove them",
    "has a backward hook": "remove the hook",
    "is offloaded by accelerate": 'load it on one GPU, with device_map="cuda"',
    "is compiled": "leave out torch.compile",
    "has had its forward replaced": "take that wrapper off",
    "not sdpa, eager or flash attention": 'load it with attn_implementation="sdpa"',
    "unpads its input on the host": 'load it with attn_implementation="sdpa"',
    "it keeps no cache": "pass use_cache=True",
    "attentions or hidden states were asked for": "leave out output_attentions and output_hidden_states",
    "hidden states were asked for": "leave out output_hidden_states",
    "LoRA's dropout is on": "call eval(), or set lora_dropout=0",
    "is the reentrant kind": "pass use_reentrant=False",
    "picks outliers on the host": 'load it in float16 or bfloat16, and keep "mlp" among the kinds',
    "keeps no memory pool for a graph": "leave backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF",
    "its cache is a StaticCache": 'pass cache_implementation="dynamic"',
    "its cache is a QuantizedCache": 'pass cache_implementation="dynamic"',
    "its cache is offloaded": 'pass cache_implementation="dynamic"',
    "no memory for a graph": "free some of the GPU's memory, or use a smaller batch",
    "gradients are on in evaluation mode": "call it under torch.no_grad()",
}


def cure_for(reason: str) -> str | None:
    return next((cure for part, cure in _CURES.items() if part in reason), None)


def with_cure(reason: str) -> str:
    return f"{reason}; {cure}" if (cure := cure_for(reason)) else reason
