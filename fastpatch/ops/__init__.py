"""The kernels as functions. Each has a plain PyTorch reference, which serves the tensors that its kernel cannot."""

from fastpatch.ops.norm import layer_norm, rms_norm
from fastpatch.ops.pool import block_mean_pool
from fastpatch.ops.reduction import reduce
from fastpatch.ops.scan import cumsum
from fastpatch.ops.sparse import sparse_attention

__all__ = ["block_mean_pool", "cumsum", "layer_norm", "reduce", "rms_norm", "sparse_attention"]
