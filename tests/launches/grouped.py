import torch

from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.experts.block import ExpertWeights, expert_block
from launches import both_ways, noise


def grouped_experts():
    for tokens, transposed in ((5, False), (301, True)) if has_wgmma(0) else ():
        up, down = ((3, 72, 272), (3, 136, 72)) if transposed else ((3, 272, 72), (3, 72, 136))
        experts = ExpertWeights(noise(*up), noise(3, 272), noise(*down), None, transposed)
        index = torch.randint(-1, 4, (tokens, 3)).cuda()  # both ends are out of range
        arguments = noise(tokens, 72), index, noise(tokens, 3), experts, SILU
        both_ways(expert_block(*arguments))
        with torch.no_grad():
            expert_block(*arguments)


LAUNCHES = [grouped_experts]
