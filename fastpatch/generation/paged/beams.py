"""Beams in pages. Those of one prompt share its full pages, and only the later pages move when they are reordered.

The host does not know which beams go on until after the next step has been queued. So it is the pages' contents that
move, on the GPU, and each row keeps its addresses.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastpatch.generation.paged.rows import Row
from fastpatch.ops.attention.pages import PAGE_TOKENS

# Of all beams' prompts together. With fewer there is little to share, and a static cache is quicker to reorder.
FEWEST_TOKENS_OF_BEAMS = 4096


class BeamPages:
    """Block n holds, for every row, the n-th page after the shared ones. The rows must have run exactly one step."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._shared = rows, [(row.length - 1) // PAGE_TOKENS for row in rows]
        self._blocks = [torch.stack([row.pages[-1] for row in rows])]
        for row, page in zip(rows, self._blocks[0], strict=True):
            row.pages[-1], row.entry[-1] = page, page.data_ptr()

    def reorder(self, parents: Tensor) -> None:
        """Also makes room for each row's next token. If it runs out of memory, no keys have moved."""
        for number, (row, shared) in enumerate(zip(self._rows, self._shared, strict=True)):
            if row.is_full:
                if (place := len(row.pages) - shared) == len(self._blocks):
                    self._blocks.append(torch.empty_like(self._blocks[0]))
                row.append(self._blocks[place][number])
        words = [block.view(torch.long) for block in self._blocks]  # torch copies wide elements faster.
        reordered = torch.empty_like(words[0])
        for block in words:
            block.copy_(torch.index_select(block, 0, parents, out=reordered))
