"""Programs with gradients: stock's gradients and dropout, under any checkpointing and at any shape."""

import contextlib
import copy
import random

import peft
import pytest
import torch
from quantised import eight_bit, four_bit
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

from fastpatch import patch_model, patch_report
from fastpatch.ops.attention import packed_mask
from fastpatch.patching.programs import history, state
from pass_cases import pair as any_pair
from pass_cases import text, with_seeded_masks
from support import torch_operators
from tape import as_torchs

CHECKPOINTS = pytest.mark.parametrize("reentrant", [None, False, True])


def pair(device, model_type="llama", reentrant=None, lora=False, **overrides):
    """Without attention's dropout, whose masks depend on the kernel."""
    stock = any_pair(device, model_type, **overrides)[1].train()
    for module in stock.modules():
        if type(module).__name__.endswith("SelfAttention"):
            module.dropout.p = 0.0
    if reentrant is not None:
        stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)
        stock = peft.get_peft_model(stock, config).train()
    return patch_model(copy.deepcopy(stock), cuda_graphs=False), stock if reentrant else with_seeded_masks(stock)


def loss_of(model, inputs, **options):
    return model(**inputs, **options)[0][inputs["attention_mask"].bool()].sin().mean()


def outcome(model, run):
    """The loss, all gradients, and a draw that shows where the random stream is afterwards."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = run(model)
    grads = {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}
    return loss.detach(), grads, torch.rand(1, device=loss.device)


def step_on(inputs):
    return lambda model: (loss := loss_of(model, inputs), loss.backward())[0]


def assert_same(ours, stock, run):
    found, expected = outcome(ours, run), outcome(stock, run)
    assert expected[1]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-3)


def is_all_served(model):
    programs = patch_report(model).programs
    return programs.calls > 0 and programs.served == programs.calls


@CHECKPOINTS
@pytest.mark.parametrize(
    ("model_type", "lora"),
    [("bert", False), ("llama", False), ("llama", True), ("qwen3", True), ("gemma3_text", False), ("olmo2", False)],
)
def test_random_shapes_get_stocks_gradients_and_dropout(device, model_type, lora, reentrant):
    (ours, stock), shapes = pair(device, model_type, reentrant, lora), random.Random(0)
    for _ in range(6):
        assert_same(
            ours, stock, step_on(text(device, shapes.randint(1, 3), shapes.randint(2, 40), shapes.random() < 0.6))
        )
    assert is_all_served(ours), patch_report(ours)


@CHECKPOINTS
def test_the_first_step_has_the_bits_of_later_ones(device, reentrant):
    ours, run = pair(device, "qwen3", reentrant, lora=True)[0], step_on(text(device))
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(outcome(ours, run), outcome(ours, run), atol=0, rtol=0)
    assert is_all_served(ours)


@pytest.mark.parametrize("padded", [False, True])
def test_attention_is_our_op_and_its_mask_is_packed_once(device, padded, monkeypatch):
    ours, packings, real = any_pair(device, "llama", dtype=torch.bfloat16)[0].train(), [], packed_mask.pack_mask
    step_on(text(device, padded=padded))(ours)
    monkeypatch.setattr(packed_mask, "pack_mask", lambda mask: packings.append(1) or real(mask))
    with torch_operators() as names:
        step_on(text(device, length=17, padded=padded))(ours)
    assert is_all_served(ours) and len(packings) == padded
    assert device == "cpu" or not any("scaled_dot_product" in name for name in names)  # The reference calls it.


def test_a_checkpoint_keeps_no_activation_of_a_program(device):
    sizes = []
    for model in pair(device, reentrant=False):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.numel()) or x, lambda x: x):
            loss_of(model, text(device))
        sizes.append(sum(saved))
    assert sizes[0] <= sizes[1]


def test_a_reference_pass_between_forward_and_backward_finds_its_states_again(device, monkeypatch):
    (ours, stock), inputs, made = pair(device, reentrant=False, lora=True), text(device), []

    def run(model):
        loss = loss_of(model, inputs)
        with torch.no_grad(), model.disable_adapter(), torch.random.fork_rng():
            reference = loss_of(model, inputs)
        model.gradient_checkpointing_enable({"use_reentrant": False})  # with a new function, as TRL does
        (loss * reference).backward()
        return loss

    assert_same(ours, stock, run)
    monkeypatch.setattr(history, "LayerState", lambda *args: made.append(1) or state.LayerState(*args))
    for _ in range(12):
        assert_same(ours.train(), stock, run)
    assert is_all_served(ours) and not made


def hooked(model):
    return model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("watching", [hooked, lambda _: FlopCounterMode(display=False)])
@pytest.mark.parametrize("watches_forward", [False, True])
def test_a_watcher_of_only_one_of_a_checkpoints_runs(device, watching, watches_forward):
    (ours, stock), inputs = pair(device, reentrant=False), text(device)

    def run(model):
        with watching(model) if watches_forward else contextlib.nullcontext():
            loss = loss_of(model, inputs)
        with contextlib.nullcontext() if watches_forward else watching(model):
            loss.backward()
        return loss

    for each in run, step_on(inputs), run:
        assert_same(ours, stock, each)


def test_a_tensor_that_gets_a_freed_inputs_address_is_not_taken_for_that_input():
    notes, memory = history.LayerHistory(), bytearray(32)
    notes.note_served(freed := torch.frombuffer(memory, dtype=torch.float32), False)
    notes.note_served(torch.zeros(8), True)
    assert notes.was_served(freed.detach()) is False
    del freed
    assert notes.was_served(torch.frombuffer(memory, dtype=torch.float32)) is True


def test_two_forwards_of_one_shape_of_which_one_has_a_hook(device):
    (ours, stock), inputs = pair(device, reentrant=False), [text(device), text(device)]

    def run(model):
        first = loss_of(model, inputs[0])
        with hooked(model):
            second = loss_of(model, inputs[1])
        (first + second).backward()
        return first + second

    assert_same(ours, stock, run)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


class ReversedAsItIs(Reversed):
    forward = staticmethod(lambda _, x: x)


def in_part_without_gradient(self, x):
    with torch.no_grad():
        scale = x.sigmoid()
    return self.down_proj(self.up_proj(x * scale))


def with_a_hook_on_a_tensor(self, x):
    (y := self.up_proj(x)).register_hook(torch.neg)
    return self.down_proj(y)


def drawing_on_the_host(self, x):
    return self.down_proj(self.up_proj(x)) * float(torch.rand(()))


def branching_after_a_draw(self, x):
    y = self.up_proj(x)
    y = y * torch.rand_like(y)
    return self.down_proj(y if x.shape[1] < 10 else y.tanh())


MLPS = {
    "an autograd function": (lambda self, x: self.down_proj(Reversed.apply(self.up_proj(x))), False),
    "one that runs no operator": (lambda self, x: self.down_proj(ReversedAsItIs.apply(self.up_proj(x))), False),
    "no_grad": (in_part_without_gradient, False),
    "a hook on a tensor": (with_a_hook_on_a_tensor, False),
    "a checkpoint": (lambda self, x: torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=False), False),
    "a draw that is read": (drawing_on_the_host, False),
    "a length in floats": (lambda self, x: torch.nn.functional.dropout(x, 0.5) / x.shape[1] ** 0.5, False),
    "detach": (lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x)), True),
    "a branch after a draw": (branching_after_a_draw, True),
}


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize(("forward", "is_served"), MLPS.values(), ids=MLPS)
def test_code_that_speaks_to_autograd_or_draws(device, forward, is_served, reentrant, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", as_torchs(forward))
    ours, stock = pair(device, reentrant=reentrant)
    for length in 6, 20, 7, 21:
        assert_same(ours, stock, step_on(text(device, length=length)))
    assert is_all_served(ours) if is_served else not patch_report(ours).programs.served


def test_freezing_weights_between_steps(device):
    ours, stock = pair(device)
    for frozen in "", "down_proj", "layers.0", "norm", "":
        for name, x in (*ours.named_parameters(), *stock.named_parameters()):
            x.requires_grad_(not frozen or frozen not in name)
        assert_same(ours, stock, step_on(text(device)))
    assert is_all_served(ours)


def test_a_second_derivative(device):
    (ours, stock), inputs = pair(device, "qwen3", attn_implementation="eager"), text(device)

    def run(model):
        (slope,) = torch.autograd.grad(loss_of(model, inputs), model.embed_tokens.weight, create_graph=True)
        (penalty := slope.square().sum()).backward()
        return penalty

    with pytest.warns(RuntimeWarning) if device == "cuda" else contextlib.nullcontext():
        assert_same(ours, stock, run)
    assert is_all_served(ours)


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("quantise", [four_bit, lambda *models: eight_bit(*models, "Int8WeightOnlyConfig")])
def test_quantised_layers_train_in_programs(device, fused, quantise, reentrant):
    def built():
        model = any_pair(device, "llama", dtype=torch.bfloat16)[1]
        quantise(model, copy.deepcopy(model))
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        ).train()

    ours, stock, run = patch_model(built(), cuda_graphs=False), built(), step_on(text(device, 4, 40))
    found, expected = (torch.cat([x.flatten() for x in outcome(model, run)[1].values()]) for model in (ours, stock))
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert is_all_served(ours) and {"gate", "add, norm"} <= fused.keys(), patch_report(ours)
