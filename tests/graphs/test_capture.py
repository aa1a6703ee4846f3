"""The engine on plain modules: capture, host reads and trust."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tape
from fastpatch import ops
from fastpatch.graphs.capture import ConditionFailed, Graph, trial
from fastpatch.graphs.closeness import is_same
from fastpatch.graphs.exact import exact_sums
from fastpatch.graphs.failures import NotNow, NotReplayable
from fastpatch.graphs.recording import SharedMemory


@torch.no_grad()
def test_a_replay_follows_new_inputs_and_weights_and_recording_changes_nothing(place):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)).to(place)
    x, total = torch.randn(4, 16, device=place), torch.zeros(32, device=place)
    graph = Graph(lambda: (total.add_((y := model(x)).sum(0)), y)[1], place)
    graph.trial()
    assert not total.any()
    x.normal_(), model[0].weight.normal_()
    torch.testing.assert_close(graph.replay(), model(x))
    torch.testing.assert_close(total, model(x).sum(0))


def test_a_forward_and_backward_pass_replay_together(place):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).to(place)
    x = torch.randn(8, 16, device=place)

    @torch.enable_grad()
    def gradients():
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    graph = Graph(gradients, place)
    x.normal_(), model[2].weight.data.normal_()
    torch.testing.assert_close(graph.replay(), gradients())


def test_a_graph_keeps_what_it_reads_alive_unless_it_is_borrowed(place):
    held = {name: torch.randn(8, device=place) for name in ("kept", "borrowed")}
    storages = {name: weakref.ref(x.untyped_storage()) for name, x in held.items()}
    graph = Graph(lambda: held["kept"] + held["borrowed"], place, borrowed={storages["borrowed"]()._cdata})
    del graph._recording  # the stand-in holds tensors, as a real graph does not
    held.clear()
    gc.collect()
    assert storages["kept"]() is not None and storages["borrowed"]() is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.tensor([1.0, 2.0, 3.0], device=x.device),
        lambda x: x + x.new_tensor(2.5).mul_(2),
        lambda x: x + torch.arange(3.0).to(x.device),
        lambda x: x[:, [2, 0]],
        lambda x: x[torch.tensor([1])],
        lambda x: (y := x.clone(), y.__setitem__(x[:, 0] > 0, x[0]))[0],
        lambda x: (y := x.clone(), y.__setitem__(x > 0, 7.0))[0],
    ],
)
def test_a_copy_from_the_host_becomes_a_constant(place, function):
    x = torch.randn(4, 3, device=place)
    graph = Graph(lambda: function(x), place)
    for _ in range(2):
        x.normal_()
        assert torch.equal(graph.replay(), function(x)) and not graph.has_conditions


def test_a_branch_becomes_a_condition_and_a_failed_replay_is_undone(place):
    x, count = torch.ones(3, device=place), torch.zeros((), device=place)
    graph = Graph(lambda: x * count.add_(1) if x.sum() > 0 else -x, place)
    assert graph.replay().tolist() == [1, 1, 1] and graph.has_conditions
    x.neg_()
    with pytest.raises(ConditionFailed, match=r"test_capture.py:\d+"):
        graph.replay()
    assert count == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * len(x.tolist()), "copies a GPU tensor to the host"),
        (lambda x: x.nonzero(), r"waits for the GPU \(nonzero\)"),
        (lambda x: x[x > 0], "selects by a mask"),
        (lambda x: F.dropout(x, 0.5), "draws random numbers"),
        (lambda x: x * 2 if torch.rand([]) < 0.5 else x, "draws random numbers"),
        (lambda x: x[x.long() + 99], "past the end of a table"),
        (lambda x: x.view(7), "fails on static inputs"),
    ],
)
def test_what_no_graph_can_hold_is_refused_with_its_line(place, function, reason):
    x, state = torch.randn(4, device=place), torch.get_rng_state()
    with pytest.raises(NotReplayable, match=rf"{reason}.* at test_capture.py:\d+") as refusal:
        Graph(lambda: function(x), place)
    assert not isinstance(refusal.value, NotNow)
    assert torch.equal(Graph(lambda: x + 1, place).replay(), x + 1) and torch.equal(state, torch.get_rng_state())


def test_an_unused_draw_on_the_host_is_made_by_each_replay(place):
    x = torch.randn(4, device=place)
    torch.manual_seed(1)
    graph = Graph(lambda: (torch.rand([]), x + 1)[1], place)
    graph.trial(), graph.replay()
    drawn = torch.rand([])
    torch.manual_seed(1)
    assert drawn == [torch.rand([]) for _ in range(2)][1]


def test_a_fault_of_ours_is_raised_when_debugging_and_else_reported(place, monkeypatch):
    x = torch.randn(4, device=place)
    with pytest.raises(TypeError):
        Graph(lambda: ops.rms_norm(x.long(), x), place)
    monkeypatch.delenv("FASTPATCH_DEBUG")
    with pytest.raises(NotReplayable, match="a fault in fastpatch"):
        Graph(lambda: ops.rms_norm(x.long(), x), place)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.nonzero, lambda x: x[x > 0]])
def test_the_cpus_stand_in_refuses_host_reads(read):
    with pytest.raises(AssertionError, match="reached a capture"):
        tape.record(lambda: read(torch.ones(1)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spelled_out", [False, True])
def test_exact_sums_give_equal_bits_with_any_padding_and_show_the_least_leak(place, dtype, spelled_out):
    q, k, v = (torch.randn(2, 4, length, 64, device=place).to(dtype) for length in (1, 512, 512))

    def attend(slots, shown):
        mask = (torch.arange(slots, device=place) < shown)[None, None, None]
        keys, values = k[:, :, :slots], v[:, :, :slots]
        if spelled_out:
            return (q @ keys.mT / 8).masked_fill(~mask, -torch.inf).softmax(-1) @ values
        return F.scaled_dot_product_attention(q, keys, values, mask)

    tight, padded, leaky = (
        trial(lambda x=x: attend(*x), place, exact_sums) for x in [(300, 300), (512, 300), (512, 301)]
    )
    assert torch.equal(tight, padded) and not is_same(leaky, tight)


@pytest.mark.gpu
def test_recording_in_a_late_pool_does_not_free_its_number():
    for _ in range(300):  # past the small integers, which Python never frees
        torch.cuda.graph_pool_handle()
    x, memory = torch.randn(4, device="cuda"), SharedMemory()
    graphs = [Graph(lambda: x + 1, x.device, memory=memory)]
    number = max(memory.pool)
    references = sys.getrefcount(number)
    graphs.append(Graph(lambda: x + 2, x.device, memory=memory))
    assert number > 256 and sys.getrefcount(number) >= references
    assert memory.holds(graphs[1].result.untyped_storage()) and torch.equal(graphs[1].replay(), x + 2)


@pytest.mark.gpu
def test_freeing_cublas_workspaces_does_not_hand_a_graphs_memory_to_others():
    x, weight = (torch.randn(shape, device="cuda").half() for shape in [(32, 16384), (256, 16384)])
    graph, other = Graph(lambda: F.linear(x, weight), x.device), Graph(lambda: F.linear(x, weight), x.device)
    expected = graph.replay().clone()
    del other
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's graphs do
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in [2**25, 2**20] * 8]
    assert torch.equal(graph.replay(), expected) and not any(x.any() for x in bystanders)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("meanwhile", "ends_it"),
    [(lambda: torch.rand(3, device="cuda"), False), (lambda: torch._C._cuda_synchronize(), True)],  # as C++ might
)
def test_another_thread_during_a_capture(meanwhile, ends_it):
    x, errors = torch.randn(4, device="cuda"), []

    def other_thread():
        try:
            meanwhile()
        except RuntimeError as error:
            errors.append(error)

    def function():
        y = x + 1
        if torch.cuda.is_current_stream_capturing():
            (thread := threading.Thread(target=other_thread)).start()
            thread.join()
        return y * 2

    if ends_it:
        with pytest.raises(NotNow, match="CUDA refused"):
            Graph(function, x.device)
    else:
        assert torch.equal(Graph(function, x.device).replay(), 2 * (x + 1)) and not errors
    torch.cuda.empty_cache()
    assert torch.equal(Graph(lambda: x + 1, x.device).replay(), x + 1) and torch.rand(3, device="cuda").sum() > 0


@pytest.mark.gpu
def test_another_threads_draws_are_those_of_its_seed_however_many_captures_begin_and_end():
    x, drawn, is_done = torch.randn(4, device="cuda"), [], threading.Event()

    def draw():
        while not is_done.is_set():
            drawn.append(torch.rand(3, device="cuda"))

    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as thread:
        drawing = thread.submit(draw)
        try:
            results = [Graph(lambda: x + 1, x.device).replay().clone() for _ in range(30)]
        finally:
            is_done.set()
        drawing.result()
    torch.manual_seed(0)
    assert torch.equal(torch.stack(drawn), torch.stack([torch.rand(3, device="cuda") for _ in drawn]))
    assert all(torch.equal(result, x + 1) for result in results)


def test_a_trial_undoes_its_writes_to_tensors_from_inference_mode(device):
    with torch.inference_mode():
        states = [torch.zeros(2, device=device) for _ in range(3)]

    def step():
        with torch.inference_mode():
            return [x.add_(1) for x in states]

    assert all(x.tolist() == [1, 1] for x in trial(step, states[0].device))
    assert not any(x.any() for x in states)
