import torch

from fastpatch.ops.norm.group_norm import group_norm
from fastpatch.ops.pointwise.chain import chain
from fastpatch.ops.pointwise.transpose import transpose
from launches import noise


@torch.no_grad()
def chains_and_group_norms():
    for width in 24, 128, 1544, 8192:
        x, vector, table = noise(2, 5, width), noise(2, 1, width, dtype=torch.float32), noise(5, 8)
        chain(
            x, vector, x, vector, vector, None, None, "multiply add keep layer_norm scale add", 1e-6, x.dtype, x.dtype
        )
        chain(
            x.transpose(0, 1),
            x[0, 0],
            table[0],
            table[1],
            None,
            None,
            None,
            "rms_norm multiply rotate",
            1e-6,
            x.dtype,
            None,
        )
        chain(x, table, table, None, None, None, None, "rotate_pairs", 0.0, torch.float32, None)
    for rows, columns in (24, 9), (1048, 9), (8, 8), (40, 136):
        added = (None, None) if columns == 9 else (noise(columns), noise(3, columns, rows))
        transpose(noise(3, rows, columns), *added)
    for side in 4, 52:
        group_norm(noise(2, 12, side, side), noise(2, 12, 1, 1), noise(12), noise(12), 3, 1e-5, True)


LAUNCHES = [chains_and_group_norms]
