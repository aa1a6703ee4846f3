"""Puts a step's tokens into a key-value cache of [batch, heads, capacity, size], in place."""

import torch
from torch import Tensor

from fastpatch.ops.attention.pages import copy_pages, pages_behind
from fastpatch.ops.core.dispatch import hand_over, is_intercepted, launches_directly
from fastpatch.ops.core.layout import aligned
from fastpatch.ops.core.library import kernels


def _fits_kernel(cache: Tensor, new: Tensor) -> bool:
    batch, heads, _, size = cache.shape
    return (
        launches_directly(new, cache, None)
        and (new.shape, new.dtype, new.device) == ((batch, heads, 1, size), cache.dtype, cache.device)
        and cache.is_contiguous()
        and cache.data_ptr() % 16 == size * cache.element_size() % 16 == 0
    )


def cache_write(keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, position: Tensor) -> None:
    """`position`, the first token's, is a tensor of one int64 on the cache's device. All tokens must fit.

    In a cache of pages, the tokens become the last ones of each row.
    """
    alike = keys.dtype is values.dtype and keys.shape[:2] == values.shape[:2]
    if is_intercepted():
        hand_over(cache_write, keys, values, new_keys, new_values, position)
    elif alike and _fits_kernel(keys, new_keys) and _fits_kernel(values, new_values):
        kernels.cache_write(keys, values, aligned(new_keys), aligned(new_values), position.view(1))
    else:
        cache_write_reference(keys, values, new_keys, new_values, position)


def cache_write_reference(keys: Tensor, values: Tensor, new_keys: Tensor, new_values: Tensor, position: Tensor) -> None:
    if (paged_keys := pages_behind(keys)) and (paged_values := pages_behind(values)):
        copy_pages(paged_keys.table, new_keys, new_values, (paged_keys.start, paged_values.start), is_to_pages=True)
        return
    count = new_keys.shape[2]
    slots = position.view(1) if count == 1 else position + torch.arange(count, device=position.device)
    keys.index_copy_(2, slots, new_keys)
    values.index_copy_(2, slots, new_values)
