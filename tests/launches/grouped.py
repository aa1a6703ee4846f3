import itertools

import torch
from quantized_experts import FORMS, random_experts

from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.experts.block import ExpertWeights, expert_block
from fastpatch.ops.experts.groups import sort_slots
from fastpatch.ops.experts.packed_products import packed_grouped_linear
from fastpatch.ops.experts.tiled import multiply_in_tiles
from fastpatch.ops.linear.experts import Gate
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


@torch.no_grad()
def packed_experts():
    """Nothing needs a gradient, which has no kernel. Its loop goes by the groups' sizes, so opcheck cannot trace it."""
    for form, tokens in itertools.product(FORMS, [5, 101]):
        up, down = (random_experts(form, 3, *shape, torch.bfloat16, "cuda")[0] for shape in ((384, 64), (48, 192)))
        experts, index = ExpertWeights(up, noise(3, 384), down, noise(3, 48), False), torch.randint(-1, 4, (tokens, 3))
        x, index = noise(tokens, 64).detach(), index.cuda()
        packed_grouped_linear(x, up, *sort_slots(index, 3), True, experts.up_bias.detach())
        expert_block(x, index, noise(tokens, 3), experts, Gate(form == "swizzled"))


@torch.no_grad()
def portable_experts():
    groups = sort_slots(torch.randint(-1, 4, (101, 3)).cuda(), 3)
    for transposed, gate in itertools.product([False, True], [None, Gate()]):
        outputs = 48 if gate else 24
        weight = noise(3, 72, outputs) if transposed else noise(3, outputs, 72)
        operands = noise(303, 24), noise(101, 72), weight, groups, noise(3, outputs), noise(101, 3), gate
        multiply_in_tiles(*operands, of_tokens=True, transposed=transposed)


LAUNCHES = [grouped_experts, packed_experts, portable_experts]
