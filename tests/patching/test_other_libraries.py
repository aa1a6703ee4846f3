"""Models of diffusers and timm, modules of the user's, and whole pipelines."""

import collections
import contextlib
import copy
import math
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import other_models
from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.inspection import layer_histories
from fastpatch.passes.graphs import CALLS_TO_RECORD
from support import assert_as_accurate, launched_kernels, tiny, word_tokenizer

pytestmark = pytest.mark.usefixtures("replay_on_cpu")
FUSED = {
    "unet": ["group_norm", "attention"],
    "flux": ["layer_norm scale add", "multiply add keep", "rms_norm multiply rotate", "attention"],
    "wan": ["layer_norm scale add", "multiply add keep", "rms_norm multiply rotate_pairs", "attention"],
    "vit": ["multiply add keep", "attention"],
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def soon_recorded(monkeypatch):
    for home in "graphs", "routing":
        monkeypatch.setattr(f"fastpatch.passes.{home}.CALLS_TO_RECORD", 2)


def programs_of(model):
    kinds = {state.kind for history in layer_histories(model) for state in history.states}
    return [program for kind in kinds for programs in kind.programs.values() for program in programs]


def replayed(model):
    return patch_report(model).replays["forward"].replayed


def first(output):
    return tree_leaves(output)[0]


def in_double(inputs):
    return {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}


@pytest.mark.usefixtures("soon_recorded")
@pytest.mark.parametrize(
    "name", [*other_models.MODELS, *(pytest.param(name, marks=pytest.mark.sweep) for name in other_models.MORE_MODELS)]
)
def test_blocks_run_as_programs_and_the_forward_replays(device, name):
    stock, new_inputs = other_models.build(name, device, torch.float16 if device == "cuda" else torch.float32)
    model, inputs = patch_model(copy.deepcopy(stock)), new_inputs()
    with launched_kernels() if device == "cuda" else contextlib.nullcontext([]) as kernels:
        eager = model(**inputs)
    for _ in range(3):
        model(**new_inputs())
    before, output = replayed(model), model(**inputs)
    assert replayed(model) == before + 1
    assert type(output) is type(eager)
    assert torch.equal(first(output), first(eager))
    expected = first(stock(**inputs))
    assert_as_accurate(first(output), expected, first(nn.Module.double(stock)(**in_double(inputs))))
    report, listing = patch_report(model), "\n".join(map(str, programs_of(model)))
    assert (report.programs.served, report.programs.refused) == (report.programs.calls, {})
    assert all(fused in listing for fused in FUSED.get(name, ()))
    assert device == "cpu" or name not in FUSED or {"chain", "group_norm"} & set(kernels)


Pair = collections.namedtuple("Pair", "tokens extras")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x, t, options=None):
        return x + self.linear(self.norm(x)) * t


class Denoiser(nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.blocks, self.embed = nn.ModuleList([Block(), Block()]), embed

    def forward(self, x, t):
        x = x + self.embed(x, t)
        for block in self.blocks:
            x = block(x, t / 100 if isinstance(t, int | float) else 1.0)
        return Pair(x, collections.OrderedDict(mean=x.mean()))


def as_tensor(x, t):
    return torch.tensor([t], dtype=torch.float64 if isinstance(t, float) else torch.int64, device=x.device).to(x).sin()


@pytest.mark.parametrize("kind", [int, float])
def test_a_timestep_is_an_input(device, kind):
    stock, x = Denoiser(as_tensor).to(device).eval(), torch.randn(2, 8, 16, device=device)
    model, eager = patch_model(copy.deepcopy(stock)), patch_model(copy.deepcopy(stock), cuda_graphs=False)
    for t in map(kind, range(CALLS_TO_RECORD + 8)):
        output = model(x, t)
        torch.testing.assert_close(output, stock(x, t))
        assert type(output) is Pair
        assert torch.equal(output.tokens, eager(x, t).tokens)
    assert replayed(model) >= 5
    assert len(programs_of(model)) == 1


@pytest.mark.usefixtures("soon_recorded")
@pytest.mark.parametrize(
    ("embed", "replays"),
    [
        (lambda x, t: x.new_full((1,), 2 * t + 0.5), True),
        (lambda x, t: x.sin() if t < 7 else x.cos(), True),
        (lambda x, t: x * math.sin(t), False),
        (lambda x, t: x[:, t % 8, None], False),
    ],
    ids=["arithmetic", "a branch", "a function on the host", "an index"],
)
def test_no_graph_keeps_an_old_timestep(device, embed, replays):
    stock, x = Denoiser(embed).to(device).eval(), torch.randn(2, 8, 16, device=device)
    model = patch_model(copy.deepcopy(stock))
    for t in range(10):
        torch.testing.assert_close(model(x, t), stock(x, t))
    assert bool(replayed(model)) == replays
    before = replayed(model)
    for _ in range(8):
        torch.testing.assert_close(model(x, 3), stock(x, 3))
    assert replayed(model) > before


@pytest.mark.usefixtures("soon_recorded")
@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_unet_takes_its_timestep_from_the_host(device, kind):
    stock, new_inputs = other_models.build("unet", device)
    model, inputs = patch_model(copy.deepcopy(stock)), new_inputs()
    for t in range(900, 200, -100):
        output = model(**inputs | {"timestep": kind(t)}).sample
    torch.testing.assert_close(output, stock(**inputs | {"timestep": kind(t)}).sample, atol=2e-3, rtol=2e-3)
    assert replayed(model) >= 2


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.scales = {"adapter": 1.0}

    def forward(self, x, t):
        self.scales["adapter"] *= t
        x = super().forward(x, self.scales["adapter"])
        self.scales["adapter"] /= t
        return x


@pytest.mark.usefixtures("soon_recorded")
def test_a_number_that_is_stored_for_a_call_leaves_no_stand_in(device):
    stock, x = Denoiser(as_tensor), torch.randn(2, 8, 16, device=device)
    stock.blocks = nn.ModuleList([Scaled(), Scaled()])
    model = patch_model(copy.deepcopy(stock.to(device).eval()))
    for t in (100.0 * 2**power for power in range(-6, 2)):
        torch.testing.assert_close(model(x, t), stock(x, t))
        assert [type(block.scales["adapter"]) for block in model.blocks] == [float, float]


class Counting(Block):
    def forward(self, x, t, options):
        options["calls"] += 1
        return super().forward(x, t)


def test_a_block_that_changes_its_options_runs_as_written(device):
    blocks, x = patch_model(nn.ModuleList([Counting()]).to(device).eval()), torch.randn(2, 16, device=device)
    for _ in range(3):
        blocks[0](x, 1.0, options := {"calls": 0})
        assert options == {"calls": 1}


@pytest.mark.usefixtures("soon_recorded")
def test_what_diffusers_code_reads_and_does_is_never_skipped(device, monkeypatch):
    from diffusers.models.transformers import transformer_flux

    stock, new_inputs = other_models.build("flux", device)
    model, inputs, seen = patch_model(copy.deepcopy(stock)), new_inputs(), []

    def assert_like_stock(calls=1):
        for _ in range(calls):
            torch.testing.assert_close(model(**inputs).sample, stock(**inputs).sample, atol=1e-4, rtol=1e-4)

    class Recorder(transformer_flux.FluxAttnProcessor):
        def __call__(self, *args):
            seen.append(None)
            return super().__call__(*args)

    assert_like_stock(4)
    assert replayed(model)
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda x, *_, **__: x)
    assert_like_stock()
    model.set_attn_processor(Recorder())
    assert_like_stock(4)
    assert len(seen) == 4 * len(model.attn_processors)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.statistics = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, track_running_stats=True)

    def forward(self, x):
        return nn.functional.normalize(nn.functional.interpolate(self.statistics(self.norm(x)), scale_factor=2))


@pytest.mark.parametrize("is_training", [False, True])
def test_running_statistics_are_updated_once(device, is_training):
    stock, x = nn.Sequential(Convolutional()).to(device).train(is_training), torch.randn(2, 4, 4, 4, device=device)
    model = patch_model(copy.deepcopy(stock))
    torch.testing.assert_close([model(x), model.state_dict()], [stock(x), stock.state_dict()])
    assert patch_report(model).programs.served == (not is_training)


def test_a_model_that_gains_nothing_is_told_so():
    assert "none so far: no kernel of ours" in str(patch_report(patch_model(nn.Conv2d(3, 3, 1))))
    assert "none so far" not in str(patch_report(patch_model(Denoiser(as_tensor))))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_without_patched_modules_can_still_be_scripted():
    model, x = patch_model(nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(8)))), torch.randn(1, 3, 2, 2)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))
    assert patch_report(model).replays["forward"].unreplayed


def test_copies_and_gradients(device):
    stock, new_inputs = other_models.build("wan", device)
    model, inputs = pickle.loads(pickle.dumps(patch_model(copy.deepcopy(stock)))), new_inputs()
    with torch.enable_grad():
        for each in model, stock:
            each.train()(**inputs).sample.square().mean().backward()
    assert patch_report(model).programs.served
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, stock)), atol=1e-4, rtol=1e-3)


def draw(pipeline, steps=2, **options):
    latents = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0)).to(pipeline.unet.dtype)
    return pipeline(["the house"] * 2, num_inference_steps=steps, latents=latents, output_type="pt", **options).images


@pytest.mark.usefixtures("soon_recorded")
def test_a_diffusers_pipeline_is_taken_whole(device):
    pipeline = other_models.stable_diffusion().to(device, torch.float16 if device == "cuda" else torch.float32)
    stock, exact = draw(pipeline, 5), draw(copy.deepcopy(pipeline).to(dtype=torch.float64), 5)
    assert patch_model(pipeline, exclude="vae.encoder") is pipeline
    assert_as_accurate(draw(pipeline, 5), stock, exact)
    report = patch_report(pipeline)
    assert {entry.name.partition(".")[0] for entry in report.patched} == {"text_encoder", "unet", "vae"}
    assert report.replays["forward"].replayed
    assert not patch_report(unpatch_model(pipeline)).patched
    assert "forward" not in vars(pipeline.unet)
    assert torch.equal(draw(pipeline, 5), stock)


def test_a_transformers_pipeline_is_taken_whole():
    pipeline = transformers.pipeline("text-generation", tiny("llama"), tokenizer=word_tokenizer(), device="cpu")
    assert patch_report(patch_model(pipeline)) == patch_report(pipeline.model)
    assert patch_report(pipeline).patched
    assert not patch_report(unpatch_model(pipeline)).patched


@pytest.mark.usefixtures("soon_recorded")
def test_a_lora_is_loaded_scaled_and_fused(device):
    stock = other_models.stable_diffusion().to(device)
    pipeline, trained = patch_model(copy.deepcopy(stock)), copy.deepcopy(stock.unet)
    trained.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    weights = {f"unet.{name}": x for name, x in peft.get_peft_model_state_dict(trained).items()}
    plain = draw(pipeline, 4)
    for change, options in [
        (lambda each: each.load_lora_weights(dict(weights)), {}),
        (lambda each: None, {"cross_attention_kwargs": {"scale": 0.5}}),
        (lambda each: (each.fuse_lora(), each.unload_lora_weights()), {}),
    ]:
        change(pipeline), change(stock)
        image = draw(pipeline, 3, **options)
        torch.testing.assert_close(image, draw(stock, 3, **options), atol=2e-3, rtol=0)
    assert (draw(pipeline, 4) - plain).abs().max() > 0.02


@pytest.mark.parametrize("patches_first", [True, False])
@pytest.mark.parametrize("way", ["model", "sequential", "group"])
def test_offloading(device, way, patches_first):
    if device == "cpu" and (way, patches_first) != ("group", True):
        pytest.skip("it needs a GPU")
    pipeline = other_models.stable_diffusion()
    expected = draw(copy.deepcopy(pipeline).to(device))
    if patches_first:
        patch_model(pipeline)
    if way == "group":
        pipeline.enable_group_offload(torch.device(device), offload_type="leaf_level")
    else:
        getattr(pipeline, f"enable_{way}_cpu_offload")()
    if not patches_first:
        patch_model(pipeline)
    for change in lambda: None, lambda: None, lambda: unpatch_model(pipeline):
        change()
        torch.testing.assert_close(draw(pipeline), expected, atol=5e-3, rtol=0)
        assert not any(x.is_cuda for x in pipeline.unet.parameters())
