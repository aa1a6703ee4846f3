"""The decode kernels are checked before they are trusted, give the same bits in each call, and obey the options."""

import copy
import functools

import pytest
import torch

import tiny_models
from calls import LOGITS, assert_same, assert_same_caches, generate, idle_entries, kernels_of_a_step, pair
from fastpatch import patch_model, patch_report, verify
from fastpatch.ops.linear import matvec
from fastpatch.programs.decode.patterns import residual
from support import tiny


@pytest.fixture
def dropped_residual(monkeypatch):
    """A fault in a fused launch: it adds zeros in place of the residual."""
    add_epilogue = residual.add_epilogue

    def faulty(trace, node, epilogue, views, residual):
        return add_epilogue(
            trace, node, epilogue, views, residual=zeros(residual.shape, residual.dtype, residual.device)
        )

    zeros = functools.cache(lambda shape, dtype, device: torch.zeros(shape, dtype=dtype, device=device))
    monkeypatch.setattr(residual, "add_epilogue", faulty)


@pytest.mark.usefixtures("dropped_residual")
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "t5"])
def test_a_faulty_kernel_is_never_trusted(device, model_type):
    ours, stock = pair(device, model_type)
    for _ in range(2):
        assert_same(ours, stock, new=30)
    assert "unfused, as its decode kernels gave other logits" in patch_report(ours).replays["generate"].verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_verify_judges_the_decode_kernels(device, dtype, is_faulty, request):
    if is_faulty:
        request.getfixturevalue("dropped_residual")
    model = tiny("llama", device, dtype)
    result = verify(model, tiny_models.inputs(model, padded=True))
    assert result.patched_error <= result.allowed_error
    assert result.passed == (result.decode_error <= result.allowed_decode_error) == (not is_faulty)
    assert result.passed or result.first_difference.startswith("model.layers.0")


@pytest.mark.parametrize("model_type", ["llama", "t5", "qwen3_moe", "qwen3_5_text"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_the_same_call_gives_the_same_bits_from_the_first(device, model_type, options):
    ours = pair(device, model_type, torch.bfloat16)[0]
    first, *later = (torch.stack(generate(ours, new=24, **LOGITS, **options).logits) for _ in range(5))
    assert all(torch.equal(logits, first) for logits in later)
    assert patch_report(ours).replays["generate"].replayed == 5


@pytest.fixture
def weights_on_matvec(monkeypatch):
    seen, run = set(), matvec.Matvec.run

    def note(launch):
        seen.update(layer.weight.untyped_storage().data_ptr() for layer in launch.layers)
        run(launch)

    monkeypatch.setattr(matvec.Matvec, "run", note)
    return seen


@pytest.mark.parametrize(
    ("options", "prefixes"),
    [
        ({}, ("model.layers", "lm_head")),
        ({"exclude": "*"}, ()),
        ({"kinds": []}, ()),
        ({"kinds": ["attention", "rms_norm"]}, ()),
        ({"kinds": "mlp"}, ("model.layers", "lm_head")),
        ({"exclude": "model.layers.0"}, ("model.layers.1", "lm_head")),
        ({"include": "model.layers.1.mlp"}, ("model.layers.1.mlp",)),
    ],
    ids=str,
)
def test_the_options_govern_the_decode_kernels(device, options, prefixes, weights_on_matvec):
    stock = tiny("llama", device)
    ours = copy.deepcopy(patch_model(copy.deepcopy(stock), **options))
    assert_same(ours, stock)
    linears = {name: x for name, x in ours.named_modules() if isinstance(x, torch.nn.Linear)}
    fused = {name for name, x in linears.items() if x.weight.data_ptr() in weights_on_matvec}
    assert fused == {name for name in linears if name.startswith(prefixes)}
    if device == "cuda" and options in ({"exclude": "*"}, {"kinds": []}):
        assert not kernels_of_a_step(ours)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_beams_share_their_encoders_keys(device, model_type, attention):
    ours, stock = pair(device, model_type)
    ours.set_attn_implementation(attention), stock.set_attn_implementation(attention)
    assert_same_caches(*assert_same(ours, stock, rows=3, num_beams=4))
    (entry,) = idle_entries(ours.generate.graphs)
    rows = [len(adapter.keys[0]) for adapter, _ in entry.cache.adapters]
    assert rows == [12, 3 if attention == "sdpa" else 12]


def test_an_attention_that_cannot_take_shared_keys_replays_on_its_own(device):
    """T5Gemma 2 joins its own keys to the encoder's, which needs a row of those for each beam."""
    ours, stock = pair(device, "t5gemma2")
    generate(ours, num_beams=2)
    assert "fault" not in str(patch_report(ours))
    assert_same(ours, stock, num_beams=2)
