import gc
import os
from unittest.mock import patch

import pytest
import torch
import transformers
import tvm_ffi  # noqa: F401 (imported later, it would replace pytest's handler, and a segfault would show no traceback)
from fusions import fused  # noqa: F401 (a fixture)

import tape
from fastpatch.ops.core import dispatch, library

pytest.register_assert_rewrite("calls", "steps", "support")


def pytest_configure(config):
    os.environ["FASTPATCH_DEBUG"] = "1"  # a fault of our own is raised, not reported
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make lives to the end, and the garbage collector would walk it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """So does most of what outlives a test. With a GPU, the rest may hold memory that must come back."""
    result = yield
    if not torch.cuda.is_available():
        gc.collect()
        gc.freeze()
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and "large" not in item.config.option.markexpr:
        pytest.skip("runs only with -m large")
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        if problem := library.device_problem(0):
            pytest.fail(f"there is a GPU, but fastpatch cannot use it: {problem}")
        if item.get_closest_marker("tensor_cores") and not library.has_tensor_cores(0):
            pytest.skip("its kernels need compute capability 8.0")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def replay_on_cpu():
    with tape.installed():
        yield


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    dispatch._warned.clear()
    # Guards follow all of these registries' functions, so one that a test left there would count as every model's code.
    registries = transformers.AttentionInterface, transformers.AttentionMaskInterface
    with patch.dict(registries[0]._global_mapping), patch.dict(registries[1]._global_mapping):
        yield
    # Workers share the GPU, and would fill it with what their largest tests left cached.
    if torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()
