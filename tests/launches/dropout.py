from fastpatch.ops.dropout.dropout import dropout
from fastpatch.ops.dropout.masks import levels_of, new_seed
from launches import noise


def dropouts():
    for shape in ((5, 7), (300, 64)):
        x = noise(*shape)
        dropout(x, new_seed(x.device), 1, levels_of(0.1)).sum().backward()


LAUNCHES = [dropouts]
