from torch import Tensor, nn

from fastpatch.ops.core.checks import check_size
from fastpatch.ops.sparse.pool import block_mean_pool


class BlockMeanPool(nn.Module):
    """Summarises keys for sparse attention: the mean of each block of tokens. See `ops.block_mean_pool`."""

    def __init__(self, block_size: int = 64) -> None:
        super().__init__()
        check_size("block_size", block_size)
        self.block_size = block_size

    def forward(self, x: Tensor, mean: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        return block_mean_pool(x, self.block_size, mean, mask)

    def extra_repr(self) -> str:
        return f"block_size={self.block_size}"
