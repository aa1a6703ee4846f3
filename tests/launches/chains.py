import torch

from fastpatch.ops.norm.group_norm import group_norm
from fastpatch.ops.pointwise.chain import chain
from launches import noise


@torch.no_grad()
def chains_and_group_norms():
    for width in 24, 128, 1544, 12288:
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
    for side in 4, 52:
        group_norm(noise(2, 12, side, side), noise(2, 12, 1, 1), noise(12), noise(12), 3, 1e-5, True)


LAUNCHES = [chains_and_group_norms]
