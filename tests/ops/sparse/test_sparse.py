"""Block selection against its rule spelled out in fp64, and attention over the chosen blocks against fp64."""

import itertools
import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F

from captured_heads import captured
from fastpatch import SparseAttentionConfig, ops
from fastpatch.ops.sparse import attention as sparse
from fastpatch.ops.sparse.block_attention import block_attention
from fastpatch.ops.sparse.block_selection import DENSE_STEPS, MOST_KEYS, as_mask, summarize
from support import HALVES, LAYOUTS, assert_rounded, laid_out, launched_kernels

MARGIN = 1.002  # within which rounding may decide


@pytest.fixture(params=["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in ("best", "portable"))])
def device(request, monkeypatch):
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", str(int(request.param == "portable")))
    return "cpu" if request.param == "cpu" else "cuda"


def config(**settings):
    return SparseAttentionConfig(**{"min_length": 0} | settings)


def operands(device, dtype, queries, keys, size=64, batch=2, heads=4, kv_heads=2):
    """Neighbouring tokens are alike, as in text, so that blocks differ in their shares."""

    def draw(heads, length):
        topics = torch.randn(batch, length // 48 + 1, heads, size).repeat_interleave(48, 1)[:, :length]
        return (1.3 * topics + torch.randn(topics.shape)).to(device, dtype).transpose(1, 2)

    return draw(heads, queries), draw(kv_heads, keys), draw(kv_heads, keys)


def padding(device, keys, *pads):
    return torch.arange(keys, device=device) >= torch.tensor(pads, device=device)[:, None]


def block_shares(q_means, k_means, real, positions, scale):
    scores = q_means.double() @ k_means.double().T * scale
    groups = torch.arange(len(k_means))
    seen = real & (8 * groups + 8 <= positions[:, None])
    shares = scores.masked_fill(~seen, -math.inf).softmax(-1)
    return shares.new_zeros(len(q_means), len(k_means) // 8 + 1).index_add(1, groups // 8, shares)


def assert_chosen_by_the_rule(entries, shares, real, start, end, dense, settings):
    count, kept = entries[0], entries[2 : 2 + entries[0]]
    visible = [block for block in range((end - 1) // 64 + 1) if real[8 * block : 8 * block + 8].any()]
    forced = {block for block in visible if dense or block == visible[0] or -1 <= block - start // 64 <= 2}
    assert entries[1] == len(visible) and kept == sorted(set(kept)) and forced <= set(kept) <= set(visible)
    chosen, dropped = ([shares[block] for block in blocks] for blocks in (set(kept) - forced, set(visible) - set(kept)))
    least = settings.threshold / max(len(visible), 1)
    budget = max(int(torch.tensor(settings.max_density or 1.0) * len(visible)), len(forced))
    assert count <= budget and min(chosen, default=math.inf) * MARGIN >= least
    assert max(dropped, default=0) <= MARGIN * (least if count < budget else min(chosen, default=math.inf))


def check_selection(q, k, mask, lists, scale, settings, causal):
    queries, keys, sharers = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    mask = torch.ones_like(k[:, 0, :, 0], dtype=torch.bool) if mask is None else mask
    k_means, q_means = summarize(k, mask).cpu(), summarize(q, mask[:, -queries:] if queries > 1 else None, 16).cpu()
    groups, lists = F.pad(mask, (0, -keys % 8)).unflatten(1, (-1, 8)).any(-1).cpu(), lists.cpu()
    for row, head, tile in itertools.product(*map(range, lists.shape[:3])):
        start = keys - queries + 128 * tile
        if queries == 1:
            means, kv_head, positions = q_means[row, head * sharers :, 0][:sharers], head, torch.tensor([start])
        else:
            means, kv_head = q_means[row, head, 8 * tile : 8 * tile + 8], head // sharers
            positions = start + 16 * torch.arange(len(means))
        place = start, min(start + 128, keys), queries > 1 and start + 128 > keys - 32
        if not causal:  # The groups that a last tile lacks attend evenly.
            means, positions = F.pad(means, (0, 0, 0, 8 - len(means))), torch.tensor([keys + 7])
            place = start, keys, tile == 0
        shares = block_shares(means, k_means[row, kv_head], groups[row], positions, scale)
        shares = (shares.amax(0) / sharers ** (1 / 6) if queries == 1 else shares.mean(0)).tolist()
        assert_chosen_by_the_rule(lists[row, head, tile].tolist(), shares, groups[row], *place, settings)


def exact(q, k, v, mask, scale, lists=None, causal=True):
    queries, keys = q.shape[2], k.shape[2]
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries if causal else keys)
    seen = seen if mask is None else seen & mask[:, None, None]
    if lists is not None:
        kept = as_mask(lists).repeat_interleave(q.shape[1] // lists.shape[1], 1)
        seen = seen & kept.repeat_interleave(128, 2)[:, :, :queries].repeat_interleave(64, 3)[..., :keys]
    return (q.double() @ k.mT * scale).masked_fill(~seen, -math.inf).softmax(-1).nan_to_num() @ v


def check(q, k, v, mask=None, causal=True, **settings):
    """Returns the density."""
    settings, scale, tally = config(**settings), q.shape[3] ** -0.5, torch.ones(2, dtype=torch.long, device=q.device)
    lists = sparse.select(q, k, mask, scale, settings, tally, causal=causal)[1]
    check_selection(q, k, mask, lists, scale, settings, causal)
    assert torch.equal(tally - 1, lists[..., :2].sum((0, 1, 2)))
    out = ops.sparse_attention(q, k, v, settings, causal=causal, mask=mask)
    assert_rounded(out, exact(q, k, v, mask, scale, lists, causal))
    return ((tally[0] - 1) / (tally[1] - 1)).item()


phases = pytest.mark.parametrize("queries", [1400, 1], ids=["prefill", "decode"])


@phases
@pytest.mark.parametrize(("size", "dtype"), list(zip([32, 64, 96, 128, 128, 256], HALVES * 3, strict=True)))
def test_head_sizes(device, queries, size, dtype):
    assert check(*operands(device, dtype, queries, 1400, size, batch=1)) < 0.95


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_padding_limits_and_layouts(device, seed):
    draw = random.Random(seed)
    keys = draw.choice([1, 64, 129, 1024, 1025, *(draw.randint(500, 2600) for _ in range(6))])
    queries, kv_heads = draw.choice([1, keys, draw.randint(1, keys)]), draw.randint(1, 2)
    shape = 8 * draw.randint(1, 20), 2, kv_heads * draw.choice([1, 3, 11] if queries == 1 else [1, 2]), kv_heads
    tensors = [laid_out(x, draw.choice(LAYOUTS)) for x in operands(device, draw.choice(HALVES), queries, keys, *shape)]
    mask = draw.choice([None, *[padding(device, keys, draw.randrange(keys), draw.randrange(keys) // 8)] * 2])
    if mask is not None:
        mask[1, keys // 3 : keys // 2] = False
    check(*tensors, mask, threshold=draw.choice([0.1, 0.5, 3]), max_density=draw.choice([None, 0.01, 0.3, 0.5]))


@pytest.mark.parametrize(
    ("length", "size", "dtype"),
    list(zip([2, 129, 577, 700, 1024, 2100], [8, 160, 80, 128, 40, 16], HALVES * 3, strict=True)),
)
def test_without_causality(device, length, size, dtype):
    tensors = operands(device, dtype, length, length, size, heads=2, kv_heads=1)
    mask = padding(device, length, 0, length // 4) & ~padding(device, length, length * 2 // 3, length)
    densities = check(*tensors, causal=False), check(*tensors, mask, causal=False, threshold=0.1, max_density=0.6)
    assert length < 1000 or max(densities) < 0.9


def test_without_causality_a_row_may_be_all_padding(device):
    check(*operands(device, torch.float16, 600, 600, 16), padding(device, 600, 600, 3), causal=False)


@pytest.mark.parametrize(
    ("queries", "keys", "min_length"), [(600, 700, 0), (700, 600, 0), (1, 700, 0), (700, 700, 701)]
)
def test_cross_attention_and_short_inputs_are_dense(device, queries, keys, min_length):
    q, k, v = operands(device, torch.float16, queries, keys, 16)
    for mask in None, padding(device, keys, 0, 300):
        out = ops.sparse_attention(q, k, v, config(max_density=0.1, min_length=min_length), causal=False, mask=mask)
        assert_rounded(out, exact(q, k, v, mask, 0.25, causal=False))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("min_length", [0, 201])
def test_views_that_torchs_kernels_cannot_read(device, dtype, min_length):
    tensors = [laid_out(x, "offset") for x in operands(device, dtype, 200, 200, 16, kv_heads=4)]
    out = ops.sparse_attention(*tensors, config(threshold=0, min_length=min_length), causal=False)
    assert_rounded(out, exact(*tensors, None, 0.25, causal=False), roundings=32 if dtype is torch.float32 else 2)


@pytest.mark.parametrize(("queries", "keys"), [(1, 70001), (300, 20011)])
def test_more_blocks_than_threads(device, queries, keys):
    tensors = operands(device, torch.float16, queries, keys, 16, batch=1, heads=2, kv_heads=1)
    assert check(*tensors, threshold=0, max_density=0.1) < (0.1 if queries == 1 else 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 200])
def test_the_longest_row(queries):
    check(*operands("cuda", torch.float16, queries, MOST_KEYS, 8, batch=1, heads=1, kv_heads=1), max_density=0.2)


@phases
def test_a_cap_among_equal_shares(device, queries):
    q, k, v = operands(device, torch.float16, queries, 1400, batch=1)
    assert check(0 * q, k, v, max_density=0.5) < 0.7


@phases
def test_threshold_zero_and_short_texts_are_dense(device, queries):
    q, k, v = operands(device, torch.float16, queries, 1400)
    for mask in (None, padding(device, 1400, 0, 300)):
        expected, real = exact(q, k, v, mask, 0.1), slice(-1100, None)
        for settings in (config(threshold=0), config(min_length=1401), True):
            out = ops.sparse_attention(q, k, v, settings, scale=0.1, mask=mask)
            assert_rounded(out[:, :, real], expected[:, :, real])


@phases
@pytest.mark.parametrize("trained", range(3), ids=list("qkv"))
def test_a_gradient_makes_it_dense_with_one_warning(device, queries, trained):
    tensors, masks = operands(device, torch.float16, queries, 1400), (None, padding(device, 1400, 0, 300))
    expected = [exact(*tensors, mask, 0.1) for mask in masks]
    tensors[trained].requires_grad_()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ops.sparse_attention(*tensors, config(min_length=1401))  # dense in any case
        with torch.no_grad():
            ops.sparse_attention(*tensors, config())
    with pytest.warns(RuntimeWarning, match="dense attention: sparse attention has no gradient") as caught:
        outs = [ops.sparse_attention(*tensors, config(), scale=0.1, mask=mask) for mask in masks]
    assert [warning.filename for warning in caught if "fastpatch" in str(warning.message)] == [__file__]
    for out, dense in zip(outs, expected, strict=True):
        assert out.requires_grad
        assert_rounded(out[:, :, -1100:], dense[:, :, -1100:])


def test_kept_summaries_follow_a_growing_cache(device):
    """Across the edges of groups and blocks, with spare room that holds anything, and across min_length."""
    (q, k, v), settings = operands(device, torch.float16, 1, 1100), config(min_length=1020)
    real, tally = padding(device, 1100, 0, 77), torch.zeros(2, dtype=torch.long, device=device)
    means = summarize(k, real & ~padding(device, 1100, 1013))
    for position in range(1013, 1040):
        mask, kept = real & ~padding(device, 1100, position + 1), (means, torch.tensor([position], device=device))
        lists = sparse.select(q, k, mask, 0.1, settings, tally, sparse.KeptSummaries(*kept))[1]
        assert bool(tally.any()) == (position >= 1020)
        filled = q, k[:, :, : position + 1], v[:, :, : position + 1]
        expected = ops.sparse_attention(*filled, settings, scale=0.1, mask=mask[:, : position + 1])
        assert_rounded(block_attention(q, k, v, mask, lists, 0.1, True).transpose(1, 2), expected.double())
    assert_rounded(means, summarize(k, mask).double())


def test_steps_go_unscored_for_a_while_after_one_that_skips_nothing(device):
    (q, k, _), real = operands(device, torch.float16, 1, 1100), padding(device, 1100, 0, 0)
    means, dense_until = summarize(k, real), torch.zeros(k.shape[:2], dtype=torch.long, device=device)

    def chosen(position, q, kept_until, **options):
        kept = sparse.KeptSummaries(means, torch.tensor([position], device=device), kept_until)
        mask = real & ~padding(device, 1100, position + 1)
        return as_mask(sparse.select(q, k, mask, 0.1, config(**options), None, kept)[1])[..., : position // 64 + 1]

    even = q.clone()
    even[0] = 0  # the first row attends evenly
    assert chosen(1000, even, dense_until)[0].all()
    assert dense_until[0].eq(1000 + DENSE_STEPS).all() and not dense_until[1].any()
    for position in 1001, 1000 + DENSE_STEPS - 1:
        ours, scored = chosen(position, q, dense_until), chosen(position, q, None)
        assert ours[0].all() and not scored[0].all() and torch.equal(ours[1], scored[1])
        assert not chosen(position, q, dense_until, max_density=0.5)[0].all()
    assert torch.equal(*(chosen(1000 + DENSE_STEPS, q, until) for until in (dense_until, None)))


@pytest.mark.hub
@pytest.mark.gpu
@pytest.mark.parametrize("queries", [4096, 1000, 1])
def test_on_a_pretrained_models_heads(queries):
    for q, k, v in captured():
        q = q[:, :, -queries:]
        assert check(q.cuda(), k.cuda(), v.cuda()) < 0.7
        ours, reference = (sparse.select(q.to(on), k.to(on), None, 0.125, config())[1] for on in ("cuda", "cpu"))
        assert (as_mask(ours).cpu() != as_mask(reference)).float().mean() < 1e-3


@pytest.mark.gpu
@phases
@pytest.mark.tensor_cores
def test_the_kernels_run_in_a_graph_and_follow_new_inputs(queries):
    tensors, graph = operands("cuda", torch.bfloat16, queries, 1400), torch.cuda.CUDAGraph()
    with launched_kernels() as names:
        ops.sparse_attention(*tensors, config())
    assert {"select_blocks", "score_decode" if queries == 1 else "score_prefill"} <= set(names)
    with torch.cuda.graph(graph):
        out = ops.sparse_attention(*tensors, config())
    torch._foreach_copy_(tensors, operands("cuda", torch.bfloat16, queries, 1400))
    graph.replay()
    assert torch.equal(out, ops.sparse_attention(*tensors, config()))


@phases
def test_under_torch_compile(device, queries):
    tensors = operands(device, torch.float16, queries, 1400, batch=1)
    compiled = torch.compile(ops.sparse_attention, fullgraph=True, backend="aot_eager", dynamic=False)
    torch.compiler.reset()
    assert torch.equal(compiled(*tensors, config()), ops.sparse_attention(*tensors, config()))


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"threshold": -0.1}, ValueError),
        ({"threshold": math.nan}, ValueError),
        ({"threshold": "0.5"}, TypeError),
        ({"max_density": 0}, ValueError),
        ({"max_density": 10}, ValueError),
        ({"min_length": -1}, ValueError),
        ({"min_length": 4096.0}, TypeError),
    ],
    ids=str,
)
def test_bad_settings(settings, error):
    with pytest.raises(error, match=f"^{next(iter(settings))}: expected .*, got"):
        SparseAttentionConfig(**settings)


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("q", lambda x: x[0], ValueError),
        ("k", lambda x: x.float(), TypeError),
        ("k", lambda x: x[:, :, :-1], ValueError),
        ("k", lambda x: x[:, [0, 1, 1]], ValueError),
        ("v", lambda x: x[:1], ValueError),
        ("v", lambda x: x.to("meta"), ValueError),
        ("mask", lambda x: x.float(), TypeError),
        ("mask", lambda x: x[:, 1:], ValueError),
        ("config", lambda _: {"threshold": 1}, TypeError),
        ("scale", lambda _: "1", TypeError),
        ("causal", lambda _: None, TypeError),
    ],
)
def test_bad_operands(device, name, spoil, error):
    arguments = dict(zip("qkv", operands(device, torch.float16, 70, 70), strict=True))
    arguments |= {"mask": padding(device, 70, 0, 3), "config": config(), "scale": 1.0, "causal": True}
    with pytest.raises(error, match=f"^{name}: expected .*, got"):
        ops.sparse_attention(**arguments | {name: spoil(arguments[name])})


def test_too_many_keys_are_refused():
    x = torch.zeros(1, 1, 1, 8).expand(1, 1, MOST_KEYS + 1, 8)
    with pytest.raises(ValueError, match=f"at most {MOST_KEYS} keys"):
        ops.sparse_attention(x, x, x)
