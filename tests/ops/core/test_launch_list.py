"""A launch list repeats what was launched on other tensors, and there is none for code that has done more."""

import ctypes
import weakref

import pytest
import torch
import tvm_ffi

from fastpatch.ops.activation.activations import SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.core import launch_list
from fastpatch.ops.core.launch_list import LaunchList, launch, new_empty


def tensor_at(view):
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    memory = (ctypes.c_float * span).from_address(view.data_ptr())
    return torch.frombuffer(memory, dtype=torch.float32).as_strided(view.shape, view.strides)


@tvm_ffi.convert
def scaled_sum_kernel(a, b, bias, out, scale):
    """Stands for a kernel on the CPU. Like one, it gets bare views of memory, which own nothing."""
    assert bias is None
    tensor_at(out).copy_(scale * (tensor_at(a) + tensor_at(b)))


def combined(a, b):
    if a.is_cuda:
        return gated_activation(a, b, SILU)
    launch(scaled_sum_kernel, a, b, None, out := new_empty(a, a.shape), 0.5)
    return out


def with_views(x, y):
    first = combined(*x.chunk(2, -1))
    second = combined(combined(first, y), first)
    return second, second[1:].t(), x[2], combined(second, y)[:, 3:]


def inputs(device, rows=6):
    """The first does not start where its memory does."""
    return torch.randn(rows + 1, 32, device=device)[1:], torch.randn(rows, 16, device=device)


@torch.no_grad()
def recorded(function, *tensors):
    with LaunchList(*tensors) as launches:
        launches.finish(*function(*tensors))
    return launches


def test_it_gives_the_codes_results_on_other_tensors_and_keeps_none(device):
    tensors = inputs(device)
    launches, held = recorded(with_views, *tensors), [weakref.ref(x.untyped_storage()) for x in tensors]
    del tensors
    assert not any(storage() is not None for storage in held)
    calls = [inputs(device) for _ in range(3)]
    for results, (x, y) in zip([launches.run(*tensors) for tensors in calls], calls, strict=True):
        torch.testing.assert_close(results, with_views(x, y), atol=0, rtol=0, check_stride=True)
        assert results[2].data_ptr() == x[2].data_ptr() and results[1].data_ptr() == results[0][1].data_ptr()


def test_other_layouts_are_refused(device):
    launches, (x, y) = recorded(with_views, *inputs(device)), inputs(device)
    shifted = torch.randn(y.numel() + 1, device=device)[1:].view(y.shape)
    for others in inputs(device, 5), (x, y.t().contiguous().t()), (x, y.half()), (x, shifted):
        assert launches.run(*others) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: [combined(y * 2, y)],
        lambda x, y: [combined(y, y) * 2],
        lambda x, y: [combined(y, y), x.t().contiguous()],
        lambda x, y: [combined(y, y).view(torch.int32)],
        lambda x, y: [x.t()],
        lambda x, y: [combined(combined(y, y).mul_(2), y)],
        lambda x, y: [combined(y, y).mul_(2)],
        lambda x, y: [combined(combined(combined(y, y), y) * 2, y)],
    ],
)
def test_code_that_does_more_or_less_than_launch_gets_no_list(device, function):
    assert recorded(function, *inputs(device)).run(*inputs(device)) is None


def test_inputs_that_overlap_get_no_list_as_the_next_ones_may_not(device):
    y = inputs(device)[1]
    launches = recorded(lambda a, b: [combined(a, b)], y, y.view(y.shape))
    assert launches.run(y, torch.randn_like(y)) is None


def chain(y):
    result = y
    for _ in range(6):
        result = combined(result, y)
    return [result]


@pytest.mark.parametrize("large_bytes", [1, 2**22])
def test_buffers_take_turns_in_the_scratch_memory(device, large_bytes, monkeypatch):
    y, other = inputs(device)[1], inputs(device)[1]
    monkeypatch.setattr(launch_list, "_LARGE_BYTES", large_bytes)
    monkeypatch.setattr(launch_list, "MOST_BYTES", 2 * y.nbytes)
    torch.testing.assert_close(recorded(chain, y).run(other), chain(other), atol=0, rtol=0)


@torch.no_grad()
def test_buffers_are_freed_as_they_would_be_without_a_recording_and_too_many_get_no_list(device, monkeypatch):
    monkeypatch.setattr(launch_list, "MOST_BYTES", 6 * 16 * 4 - 1)
    y = inputs(device)[1]
    with LaunchList(y) as launches:
        first = weakref.ref((result := combined(y, y)).untyped_storage())
        result = combined(result, y)
        assert first() is None
        launches.finish(result)
    assert launches.run(y) is None
