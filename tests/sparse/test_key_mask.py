"""Which masks sparse attention takes."""

import torch

from fastpatch.sparse.key_mask import causal_key_mask


def test_which_masks_are_causal_with_padding():
    keys, causal = torch.rand(3, 9) < 0.7, torch.ones(6, 9, dtype=torch.bool).tril(3)
    mask = (causal & keys[:, None])[:, None]
    assert torch.equal(causal_key_mask(mask), keys)
    assert causal_key_mask(mask & causal.triu(1)) is None
    assert causal_key_mask(keys[:, None, None].expand_as(mask)) is None
