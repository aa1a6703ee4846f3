import itertools

import torch
from random_weights import FORMATS, portable_tiles, random_weight

from fastpatch.ops.linear import matvec
from fastpatch.ops.linear.packed_linear import packed_linear
from fastpatch.ops.linear.row_adapters import Adaptation, AdaptedLayer, RowAdapter, adapt
from fastpatch.ops.linear.unpack import as_matrix
from fastpatch.ops.linear.weights import byte_range
from launches import both_ways, noise


@torch.no_grad()
def matvecs():
    for (rows, inputs, outputs), normed in itertools.product(
        [(1, 72, 9000), (2, 2056, 24), (13, 5000, 72)], [False, True]
    ):
        x, other, tables = noise(rows, inputs), noise(rows, outputs), tuple(noise(2, rows, 12))
        before = matvec.Norm(noise(inputs), noise(rows, inputs), 1e-6, 0.0, 0) if normed else None
        layers = [matvec.Layer(noise(outputs, inputs), noise(outputs), *noise(2, rows, outputs)) for _ in range(3)]
        matvec.Matvec(x, before, layers[:1], matvec.ADD, other).run()
        layers[1].result = None
        matvec.Matvec(x, before, layers[:2], matvec.GATE).run()
        layers[2].cache = noise(rows, outputs // 24, 5, 24)
        rotation = {"tables": tables, "head_size": 24, "position": torch.tensor(4).cuda()}
        matvec.Matvec(x, before, layers, matvec.ROTATE, **rotation).run()


@torch.no_grad()
def matvec_formats():
    cases = [(form, torch.bfloat16) for form in FORMATS] + [(form, torch.float32) for form in FORMATS[:2]]
    for (form, dtype), (rows, inputs, outputs) in itertools.product(
        cases, [(1, 576, 2150), (3, 320, 18), (9, 1088, 38)]
    ):

        def some(*shape, dtype=dtype):
            return noise(*shape, dtype=dtype)

        closing = matvec.Norm(some(inputs), some(rows, inputs), 1e-6, 1.0, 0)
        sandwich = matvec.Sandwich(closing, *some(2, rows, inputs))
        norm = matvec.Norm(some(inputs), some(rows, inputs), 1e-6, 0.0, 0, some(inputs), center=True)
        layer = matvec.Layer(random_weight(form, outputs, inputs, dtype, "cuda"), some(outputs), some(rows, outputs))
        data, size = byte_range(layer.weight)
        upcoming = [matvec.ByteRange(data, size // 3, size - size // 3)]
        launch = matvec.Matvec(some(rows, inputs), norm, [layer], sandwich=sandwich, upcoming=upcoming)
        launch.run()
        rank, adapters = {1: (20, torch.float32), 3: (3, torch.float32), 9: (8, dtype)}[rows]
        down, up = some(rank, inputs, dtype=adapters), some(outputs, rank, dtype=adapters)
        layer.adapter = matvec.Adapter(down, up, 2.0, some(rows, outputs))
        layer.scaling = matvec.Scaling(0.5, some(rows, outputs))
        launch.run()


def packed_products():
    shapes = [(5, 96, 37), (29, 1184, 260), (50, 64, 258), (131, 416, 24)]
    for form, (rows, inputs, outputs) in zip(FORMATS[2:], itertools.cycle(shapes), strict=False):
        x, weight = noise(rows, inputs), random_weight(form, outputs, inputs, torch.bfloat16, "cuda")
        both_ways(packed_linear(x, weight, noise(outputs)))
        with portable_tiles():
            packed_linear(x, weight)
    as_matrix(weight, torch.float32)


@torch.no_grad()
def row_adapters():
    for (rows, inputs, outputs), dtype in itertools.product(
        [(3, 72, 40), (19, 8200, 130)], [torch.bfloat16, torch.float32]
    ):
        x, (y, out) = noise(rows, inputs, dtype=dtype), noise(2, rows, outputs, dtype=dtype)
        choices, seed = torch.randint(4, (rows,)).cuda(), torch.tensor([5]).cuda()
        adapters = tuple(
            RowAdapter(noise(rank, inputs, dtype=kind), noise(outputs, rank, dtype=kind), seed, 1000, number, 0.5)
            for number, (rank, kind) in enumerate([(3, torch.float16), (20, torch.float32), (8, torch.bfloat16)])
        )
        adapt(y, x, choices, *adapters[1])
        layer = AdaptedLayer(y, adapters, out)
        Adaptation(x, choices, [layer, layer], gate=0).run()
        Adaptation(x, choices, [layer], residual=y).run()


LAUNCHES = [matvecs, matvec_formats, packed_products, row_adapters]
