"""What each launch of linear layers asks L2 for."""

import torch

from fastpatch.programs.decode import lookahead


def test_each_byte_is_asked_for_once_and_no_further_ahead_than_the_limit(monkeypatch):
    monkeypatch.setattr(lookahead, "BYTES_AHEAD", 1024)
    a, b, c, d, e = (torch.empty(rows, 16, dtype=torch.float16) for rows in (8, 16, 32, 96, 4))
    launches, order = [[a], [b], [c, d], [e]], []
    names = {x.data_ptr(): name for x, name in zip((a, b, c, d, e), "abcde", strict=True)}

    def asked():
        run = lookahead.Lookahead(order)
        return [[(names[x.data_ptr()], start, size) for x, start, size in run.after(launch)] for launch in launches]

    assert asked() == [[], [], [], []]  # the first run learns the order
    assert asked() == [
        [("b", 0, 512), ("c", 0, 128), ("d", 0, 384)],
        [("c", 128, 128), ("d", 384, 384)],
        [("e", 0, 128)],
        [],
    ]
