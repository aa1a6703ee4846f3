import torch

from fastpatch.ops.activation.activations import GELU
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.linear.activated_linear import activated_linear
from launches import noise


@torch.no_grad()
def activated_linears():
    # Ragged edges, and enough tiles for each warpgroup to take several.
    for rows, columns, depth in [(17, 72, 40), (197, 520, 904), (4100, 1800, 136)] if has_wgmma(0) else []:
        activated_linear(noise(rows, depth), noise(columns, depth), noise(columns), GELU)


LAUNCHES = [activated_linears]
