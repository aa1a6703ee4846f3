"""Attention over packed texts gives each real token what attention over the padded batch does."""

import pytest
import torch
import torch.nn.functional as F

from attention_cases import formula
from fastpatch.ops.attention.dropout import factors
from fastpatch.ops.attention.packed_tokens import PackedTokens
from fastpatch.ops.attention.text_attention import text_attention
from fastpatch.ops.attention.texts import find_texts
from fastpatch.ops.dropout.masks import new_seed
from support import FLOATS, HALVES, assert_as_accurate, doubled, launched_kernels, with_gradients

LENGTH, LENGTHS = 400, [400, 1, 129, 0, 64, 257, 128, 7]
RULES = {
    "causal": lambda q, k: k <= q,
    "full": lambda q, k: (k <= q) | (k > q),
    "window": lambda q, k: (k - q).abs() <= 40,
    "causal window": lambda q, k: (k <= q) & (q - k < 150),
    "restarts": lambda q, k: (k <= q) & (q // 170 == k // 170),
    "prefix": lambda q, k: (k <= q) | (k < 300),
}
LARGE_HEADS = pytest.param(torch.bfloat16, 256, marks=pytest.mark.gpu)


@pytest.fixture(params=["default", "portable"])
def either_kernel(request, device, monkeypatch):
    if device == "cpu" and request.param == "portable":
        pytest.skip("the CPU has one path")
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", str(int(request.param == "portable")))


def batch(device, rule):
    """Rows are padded on either side, and one has a hole."""
    places = torch.arange(LENGTH, device=device)
    real = places < torch.tensor(LENGTHS, device=device)[:, None]
    real[::2] = real[::2].flip(1)
    real[5, 30:50] = False
    return real, RULES[rule](places[:, None], places) & real[:, None]


def operands(device, dtype, size, tokens):
    return [torch.randn(1, tokens, heads, size, device=device).to(dtype).transpose(1, 2) for heads in (4, 2, 2)]


def on_torch(real, mask, q, k, v):
    rows = torch.arange(len(real), device=real.device)[:, None].expand_as(real)[real]
    columns = torch.arange(LENGTH, device=real.device).expand_as(real)[real]
    seen = mask[rows[:, None], columns[:, None], columns] & (rows[:, None] == rows)
    return F.scaled_dot_product_attention(q, *(x.repeat_interleave(2, 1) for x in (k, v)), seen, scale=0.2).transpose(
        1, 2
    )


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [*zip(FLOATS, [64, 64, 128], strict=True), (torch.float32, 24), (torch.bfloat16, 40), (torch.float16, 256)],
)
def test_it_is_as_accurate_as_torch(device, rule, dtype, size):
    real, mask = batch(device, rule)
    texts, tensors = find_texts(mask, tokens := PackedTokens(real)), operands(device, dtype, size, int(real.sum()))
    assert tokens.count == len(texts.ranges)
    ours = text_attention(*tensors, *texts, None, 0.2, 0)[0]
    assert_as_accurate(ours, on_torch(real, mask, *tensors), on_torch(real, mask, *doubled(tensors)))


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("dtype", "size"), [*zip(HALVES, [64, 128], strict=True), (torch.bfloat16, 40), LARGE_HEADS])
@pytest.mark.filterwarnings("ignore:fastpatch.* has none for head size 256")  # on the portable path
def test_so_are_its_gradients(device, rule, dtype, size):
    real, mask = batch(device, rule)
    texts, tensors = find_texts(mask, PackedTokens(real)), operands(device, dtype, size, int(real.sum()))
    incoming = torch.randn_like(tensors[0].transpose(1, 2))
    ours = with_gradients(lambda *x: text_attention(*x, *texts, None, 0.2, 0)[0], tensors, incoming)
    stock, exact = (
        with_gradients(lambda *x: on_torch(real, mask, *x), x, incoming) for x in (tensors, doubled(tensors))
    )
    for results in zip(ours, stock, exact, strict=True):
        assert_as_accurate(*results)


@pytest.mark.gpu
def test_no_address_before_the_tokens_is_touched():
    """They lie far apart, so as many tokens before them would be in no mapped memory."""
    real, mask = batch("cuda", "causal")
    texts, tensors = find_texts(mask, PackedTokens(real)), operands("cuda", torch.bfloat16, 64, int(real.sum()))
    torch.cuda.empty_cache()
    memory, incoming = (
        tensors[0].new_empty(1, len(texts.ranges), 2**14, 64),
        torch.randn_like(tensors[0].transpose(1, 2)),
    )
    apart = [
        part.transpose(1, 2).copy_(x) for part, x in zip(memory[:, :, :8].split([4, 2, 2], 2), tensors, strict=True)
    ]
    results = (
        with_gradients(lambda *x: text_attention(*x, *texts, None, 0.2, 0)[0], x, incoming) for x in (apart, tensors)
    )
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("lengths", [[1], [150, 1, 37, 200]])
@pytest.mark.parametrize("rule", ["causal", "window"])
def test_dropout_draws_for_each_text_as_for_the_batch_entry_at_its_start(device, rule, lengths):
    places = torch.arange(max(lengths), device=device)
    real, seen = places < torch.tensor(lengths, device=device)[:, None], RULES[rule](places[:, None], places)
    texts, seed = find_texts(seen & real[:, None], PackedTokens(real)), new_seed(places.device)
    tensors, incoming = (
        operands(device, torch.float16, 64, sum(lengths)),
        torch.randn(1, sum(lengths), 4, 64).to(device),
    )

    def exact(*tensors):
        outputs, start = [], 0
        for length, *text in zip(lengths, *(x.split(lengths, 2) for x in tensors), strict=True):
            kept = factors(seed, 8000, 1, 4, length, length, start)
            outputs.append(formula(*text, 0.2, False, seen[None, :length, :length], None, kept)[0])
            start += length
        return torch.cat(outputs, 1)

    ours = with_gradients(lambda *x: text_attention(*x, *texts, seed, 0.2, 8000)[0], tensors, incoming)
    for found, expected in zip(ours, with_gradients(exact, doubled(tensors), incoming), strict=True):
        torch.testing.assert_close(found.double(), expected, atol=0.02, rtol=0.01)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("rule", ["causal", "full", "window"])
def test_one_texts_nan_reaches_no_other(device, rule):
    real, mask = batch(device, rule)
    texts, tensors = find_texts(mask, PackedTokens(real)), operands(device, torch.bfloat16, 64, int(real.sum()))
    is_spoilt = torch.zeros(len(texts.ranges), 1, 1, dtype=torch.bool, device=device)
    is_spoilt[401:530] = True
    incoming = torch.randn_like(tensors[0].transpose(1, 2))
    spoilt = [x.masked_fill(is_spoilt[:, 0], torch.nan) for x in tensors]
    ours, clean = (
        with_gradients(lambda *x: text_attention(*x, *texts, None, 0.2, 0)[0], x, incoming) for x in (spoilt, tensors)
    )
    assert torch.equal(ours[0].masked_fill(is_spoilt, 0), clean[0].masked_fill(is_spoilt, 0))
    for grad, expected in zip(ours[1:], clean[1:], strict=True):
        assert torch.equal(grad.masked_fill(is_spoilt[:, 0], 0), expected.masked_fill(is_spoilt[:, 0], 0))


@pytest.mark.gpu
@pytest.mark.tensor_cores
def test_the_kernels_run_on_more_tiles_than_multiprocessors():
    real = torch.arange(LENGTH, device="cuda") < torch.randint(1, LENGTH, (40, 1), device="cuda")
    mask, tensors = real[:, None].expand(-1, LENGTH, -1), operands("cuda", torch.bfloat16, 64, int(real.sum()))
    with launched_kernels() as names:
        ours = text_attention(*tensors, *find_texts(mask, PackedTokens(real)), None, 0.2, 0)[0]
    assert names[0] == "key_ranges" and names[1] in ("attention_wgmma", "attention_mma")
    assert_as_accurate(ours, on_torch(real, mask, *tensors), on_torch(real, mask, *doubled(tensors)))


def test_positions_that_start_again_make_several_texts(device):
    real = torch.ones(1, LENGTH, dtype=torch.bool, device=device)
    places = torch.arange(LENGTH, device=device)
    texts = find_texts(RULES["restarts"](places[:, None], places)[None], PackedTokens(real))
    assert sorted(set(map(tuple, texts.tiles[:, :2].tolist()))) == [(0, 170), (170, 170), (340, 60)]


@pytest.mark.parametrize(
    ("query", "keys", "is_seen"),
    [
        (300, 0, True),
        (300, 290, False),
        (300, 300, False),
        (300, slice(None), False),
        (399, 271, True),
        (280, 399, True),
    ],
    ids=["padding", "a gap", "not itself", "nothing", "an early key", "a late key"],
)
def test_a_mask_that_ranges_cannot_describe_has_no_texts(device, query, keys, is_seen):
    real, mask = batch(device, "window")
    mask[2, query, keys] = is_seen
    assert find_texts(mask, PackedTokens(real)) is None


@pytest.mark.parametrize(("dtype", "width"), [*zip(FLOATS, [4, 24, 136], strict=True), (torch.bfloat16, 3)])
def test_tokens_and_their_gradients_move_in_and_out(device, dtype, width):
    real, _ = batch(device, "full")
    tokens, x = PackedTokens(real, fill=7.0), torch.randn(*real.shape, 2, width, device=device).to(dtype)
    kept, incoming = real[..., None, None], torch.randn_like(x)
    assert torch.equal(tokens.pack(x)[0], x[real]) and torch.equal(tokens.pack(x[:1])[0], x[:1].expand_as(x)[real])
    states, grad = with_gradients(lambda x: tokens.unpack(tokens.pack(x)), [x], incoming)
    assert torch.equal(states, x.where(kept, 7.0)) and torch.equal(grad, incoming * kept)
    keys, grad = with_gradients(
        lambda x: tokens.unpack_heads(tokens.pack(x).transpose(1, 2)), [x], incoming.transpose(1, 2)
    )
    assert keys.is_contiguous() and torch.equal(keys.transpose(1, 2), x * kept) and torch.equal(grad, incoming * kept)
