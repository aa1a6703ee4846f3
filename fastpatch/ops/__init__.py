"""The kernels as functions. Each has a plain PyTorch reference, which serves the tensors that its kernel cannot."""

from fastpatch.ops.axis.reduction import reduce
from fastpatch.ops.axis.scan import cumsum
from fastpatch.ops.norm.variants import layer_norm, rms_norm
from fastpatch.ops.sparse.attention import sparse_attention
from fastpatch.ops.sparse.pool import block_mean_pool

__all__ = ["block_mean_pool", "cumsum", "layer_norm", "reduce", "rms_norm", "sparse_attention"]
