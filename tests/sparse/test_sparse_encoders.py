"""Models whose attention is not causal, against stock models whose SDPA is replaced by the public op."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import other_models
from fastpatch import SparseAttentionConfig, ops, patch_model, patch_report, unpatch_model
from support import assert_as_accurate, launched_kernels

CAPPED = SparseAttentionConfig(threshold=0.9, max_density=0.6, min_length=500)
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
pytestmark = pytest.mark.usefixtures("replay_on_cpu")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def texts(length=700):
    mask = torch.arange(length) < torch.tensor([[length], [length - 130]])
    return {"input_ids": torch.randint(5, 50, (2, length)), "attention_mask": mask.long()}


def of_transformers(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    config.initializer_range = config.init_std = 0.2
    return transformers.AutoModel.from_config(config).eval()


def bert():
    return of_transformers("bert", **SIZES, vocab_size=50, max_position_embeddings=800), texts()


def modernbert():
    special = dict.fromkeys((f"{x}_token_id" for x in ("pad", "bos", "eos", "cls", "sep")), 0)
    return of_transformers("modernbert", **SIZES, **special, vocab_size=50), texts()


def dinov2():
    return of_transformers("dinov2", **SIZES, patch_size=2, image_size=52), {"pixel_values": torch.randn(1, 3, 52, 52)}


def whisper():
    """Its decoder is as long as its encoder, so that shapes alone do not show the cross-attention."""
    sizes = {"attention_heads": 2, "layers": 2, "ffn_dim": 32}
    sizes = {f"{part}_{name}": x for part in ("encoder", "decoder") for name, x in sizes.items()}
    lengths = {"max_source_positions": 600, "max_target_positions": 600}
    model = of_transformers("whisper", **sizes, **lengths, d_model=32, vocab_size=50, pad_token_id=0, use_cache=False)
    return model, {"input_features": torch.randn(1, 80, 1200), "decoder_input_ids": torch.randint(50, (1, 600))}


def of_another_library(name, **shapes):
    model, inputs = other_models.build(name)
    return model, inputs() | {name: torch.randn(shape) for name, shape in shapes.items()}


def timm_vit():
    model = other_models.timm().create_model("vit_tiny_patch16_224", img_size=52, patch_size=2, depth=2, embed_dim=48)
    model.global_pool = "avg"
    return model.eval(), {"x": torch.randn(1, 3, 52, 52)}


def wan():
    return of_another_library("wan", hidden_states=(2, 16, 3, 28, 32))


def flux():
    return of_another_library("flux", hidden_states=(2, 660, 64), img_ids=(660, 3))


def unet():
    return of_another_library("unet", sample=(2, 4, 26, 26))


def on(device, make, dtype=torch.float32):
    model, inputs = make()
    tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}
    inputs |= {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in tensors.items()}
    return nn.Module.to(model, device, dtype), inputs


def output(model, inputs):
    result = model(**inputs)
    return result if torch.is_tensor(result) else result[0]


def on_the_public_op(stock, inputs, is_sparse=lambda index: True):
    """`is_sparse` gets the number of each of SDPA's calls."""
    real, calls = F.scaled_dot_product_attention, iter(range(100))

    def attend(query, key, value, attn_mask=None, scale=None, **options):
        if not is_sparse(next(calls)):
            return real(query, key, value, attn_mask, scale=scale, **options)
        mask = None if attn_mask is None else attn_mask[:, 0, 0]
        with mock.patch.object(F, "scaled_dot_product_attention", real):
            return ops.sparse_attention(query, key, value, CAPPED, causal=False, scale=scale, mask=mask)

    with mock.patch.object(F, "scaled_dot_product_attention", attend):
        return output(stock, inputs)


def error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


@pytest.mark.parametrize("make", [bert, modernbert, dinov2, whisper, timm_vit, wan, flux, unet])
def test_long_self_attention_is_sparse_in_programs_and_as_written(device, make):
    stock, inputs = on(device, make)
    sparse_calls = {modernbert: 1, whisper: 2}.get(make, 100)  # The others have a window, or are the decoder's.
    expected = on_the_public_op(stock, inputs, lambda index: index < sparse_calls)
    bound = error(output(stock, inputs), expected) / 20
    ours = patch_model(copy.deepcopy(stock), sparse_attention=CAPPED)
    assert all(error(output(ours, inputs), expected) < bound for _ in range(2))
    report = patch_report(ours)
    assert 0.5 < report.prefill_density < 0.8 and report.decode_density is None
    assert report.programs.served == report.programs.calls > 0, report.programs.refused
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert error(output(ours, inputs), expected) < bound
    assert patch_report(ours).programs.served == report.programs.served


@pytest.mark.parametrize("make", [bert, wan])
def test_half_types_with_every_block_kept(device, make):
    stock, inputs = on(device, make, torch.bfloat16)
    wide = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    ours = patch_model(copy.deepcopy(stock), sparse_attention=SparseAttentionConfig(threshold=0, min_length=0))
    results = output(ours, inputs), output(stock, inputs), output(stock.float(), wide)
    assert_as_accurate(*results, torch.bfloat16)
    assert patch_report(ours).prefill_density == 1


@pytest.mark.gpu
@pytest.mark.parametrize("make", [bert, timm_vit, wan])
@pytest.mark.tensor_cores
def test_the_kernels_run_once_in_each_layer(make):
    model, inputs = on("cuda", make, torch.float16)
    first = output(patch_model(model, sparse_attention=CAPPED), inputs)
    with launched_kernels() as names:
        assert torch.equal(output(model, inputs), first)
    assert names.count("score_prefill") == names.count("select_blocks") == 2


def test_what_stays_dense_in_an_encoder(device):
    stock, inputs = on(device, bert)
    ours = patch_model(copy.deepcopy(stock), sparse_attention=CAPPED)
    short = {name: x[:, -400:] for name, x in inputs.items()}
    assert error(output(ours, short), output(stock, short)) < 1e-4
    with torch.enable_grad():
        assert error(output(ours, inputs).detach(), output(stock, inputs).detach()) < 1e-4
    assert patch_report(ours).prefill_density is None
    mask = inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None].repeat(1, 1, 700, 1)
    assert error(output(ours, inputs), output(stock, inputs)) > 1e-2
    mask[1, 0, 699, 300] = False
    assert error(output(ours, inputs), output(stock, inputs)) < 1e-4
    assert "a mask that is more than padding" in str(patch_report(ours))


class OwnAttention(nn.Module):
    def forward(self, x, context=None, **options):
        q, k = (y.unflatten(2, (2, -1)).transpose(1, 2) for y in (x, x if context is None else context))
        return F.scaled_dot_product_attention(q, k, k, **options)


def test_what_stays_dense_around_a_direct_call(device):
    stock, ours = OwnAttention(), patch_model(OwnAttention(), sparse_attention=CAPPED)
    x, context, wide = (torch.randn(1, 700, width, device=device) / 4 for width in (32, 32, 1024))
    bias = torch.randn(700, 700, device=device)
    for inputs in {"context": context}, {"is_causal": True}, {"attn_mask": bias}, {"x": wide}:
        assert error(ours(**{"x": x} | inputs), stock(**{"x": x} | inputs)) < 1e-4
    assert patch_report(ours).prefill_density is None
    assert error(ours(x, x), stock(x)) > 1e-2


class Unseen(nn.Module):
    """Stands for a layer whose attention launches a kernel through a pointer."""

    class Attention(OwnAttention):
        def forward(self, x):
            x.data_ptr()
            return F.scaled_dot_product_attention(x[None], x[None], x[None])[0]

    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), self.Attention()

    def forward(self, x):
        return x + self.attention(self.norm(x))


def test_a_trace_still_sees_who_takes_a_pointer(device):
    ours = patch_model(nn.Sequential(Unseen()).to(device).eval(), sparse_attention=CAPPED)
    ours(torch.randn(1, 700, 16, device=device))
    assert list(patch_report(ours).programs.refused) == ["launches a kernel that no operator shows"]


def test_copies_of_an_encoder_stay_sparse_and_unpatching_is_exact(device):
    stock, inputs = on(device, dinov2)
    ours = patch_model(copy.deepcopy(stock), sparse_attention=CAPPED)
    with torch.inference_mode():
        expected = output(ours, inputs)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert patch_report(twin).prefill_density is None
        assert torch.equal(output(twin, inputs), expected)
    assert torch.equal(output(unpatch_model(ours), inputs), output(stock, inputs))
