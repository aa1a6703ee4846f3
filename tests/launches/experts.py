import itertools

import torch
from quantized_experts import FORMS, random_experts

from fastpatch.ops.linear.experts import Gate, Products, expert_linear
from fastpatch.ops.linear.routing import Routing, RowOp
from launches import noise


@torch.no_grad()
def expert_products():
    shapes = [(1, 3, 1032, 48), (13, 5, 72, 80), (64, 4, 8, 16)]
    for (rows, slots, inputs, outputs), transposed in itertools.product(shapes, [False, True]):
        pairs, index = rows * slots, torch.randint(-1, 5, (rows, slots)).cuda()  # both ends are out of range
        product = index, noise(4, inputs, outputs) if transposed else noise(4, outputs, inputs), noise(4, outputs)
        expert_linear(noise(rows, inputs), *product, None, transposed)
        for interleaved in False, True:
            outs = noise(pairs, outputs), Gate(interleaved), noise(pairs, outputs // 2)
            Products(noise(rows, inputs), *product, None, transposed, *outs, upcoming=product[1]).run()
        out, residual, total = noise(3, rows, outputs)
        after = {"residual": residual, "total": total, "reads_early": True}
        Products(noise(pairs, inputs), *product, noise(rows, slots), transposed, out, **after).run()


@torch.no_grad()
def packed_expert_products():
    for form, rows in itertools.product(FORMS, [1, 21]):
        weight, _ = random_experts(form, 4, 48, 576, torch.bfloat16, "cuda")
        product = torch.randint(-1, 5, (rows, 3)).cuda(), weight, None if form == "int8" else noise(4, 48).float()
        expert_linear(noise(3 * rows, 576), *product, noise(rows, 3), False)
        outs = noise(3 * rows, 48), Gate(form == "swizzled"), noise(3 * rows, 24)
        Products(noise(rows, 576), *product, None, False, *outs, upcoming=weight.data).run()


@torch.no_grad()
def routing():
    emit, wide = (launch := Routing(3)).emit, torch.float32
    scores = emit(RowOp.SOFTMAX, wide, 300, emit(RowOp.LOAD, torch.bfloat16, 300, data=noise(3, 300)), segment=300)
    sums = emit(RowOp.SUM, wide, 12, scores, segment=25)
    hidden = emit(RowOp.SCATTER, wide, 12, sums, emit(RowOp.TOP, torch.int64, 5, sums, segment=12), segment=12)
    masked = emit(RowOp.FILL_WHERE, torch.half, 300, scores, hidden)
    index = emit(RowOp.TOP, torch.int64, 24, masked, segment=25)
    emit(RowOp.PREFETCH, torch.bfloat16, 0, index, data=noise(20, 64, 64))
    emit(RowOp.STORE, torch.int64, 0, index, data=torch.empty(3, 24, dtype=torch.int64, device="cuda"))
    emit(
        RowOp.STORE, torch.bfloat16, 0, emit(RowOp.GATHER, torch.half, 24, masked, index, segment=25), data=noise(3, 24)
    )
    launch.run()


LAUNCHES = [expert_products, packed_expert_products, routing]
