"""One line that runs a HuggingFace transformers model on compiled CUDA kernels, with the same answers."""

from fastpatch import old_names, ops
from fastpatch.inspection import patch_report
from fastpatch.modules.norm import FastLayerNorm, FastRMSNorm, FastT5LayerNorm
from fastpatch.modules.pool import BlockMeanPool
from fastpatch.ops.sparse.config import SparseAttentionConfig
from fastpatch.patcher import patch_model, unpatch_model
from fastpatch.verification import verify
from fastpatch.version import __version__ as __version__

__all__ = [
    "BlockMeanPool",
    "FastLayerNorm",
    "FastRMSNorm",
    "FastT5LayerNorm",
    "SparseAttentionConfig",
    "ops",
    "patch_model",
    "patch_report",
    "unpatch_model",
    "verify",
]

old_names.restore_all()
