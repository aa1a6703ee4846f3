import itertools

import torch

from fastpatch.ops.linear import matvec
from launches import noise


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


LAUNCHES = [matvecs]
