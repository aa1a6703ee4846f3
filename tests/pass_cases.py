"""Tiny models of every kind for the tests of passes, and their inputs."""

import copy
import functools
import itertools

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

import tiny_models
from fastpatch import patch_model, patch_report
from fastpatch.ops.dropout.masks import factors, levels_of, new_seed
from fastpatch.passes.graphs import CALLS_TO_RECORD
from fastpatch.passes.tree import flatten

WARM_UP = CALLS_TO_RECORD + 1  # calls of one shape: they pay for its recording, and the last makes it
TRAINING_WARM_UP = WARM_UP + 1  # another step checks it again


@functools.cache
def _built(model_type, head, overrides):
    config = tiny_models._shrink(transformers.CONFIG_MAPPING[model_type](), dict(overrides))
    torch.manual_seed(0)
    with torch.no_grad():
        model = getattr(transformers, f"AutoModel{head}").from_config(config, dtype=torch.float32).eval()
        tiny_models._redraw(model)
    return model


def pair(device, model_type="bert", head="", dtype=torch.float32, patch=None, **overrides):
    """A patched model, and its stock twin."""
    stock = copy.deepcopy(_built(model_type, head, tuple(overrides.items()))).to(device, dtype)
    return patch_model(copy.deepcopy(stock), **patch or {}), stock


def without_dropout(model):
    for module in model.modules():
        rates = [name for name, x in vars(module).items() if type(x) is float and ("dropout" in name or name == "p")]
        vars(module).update(dict.fromkeys(rates, 0.0))
    return model


def with_seeded_masks(stock):
    """Has the dropout modules in its layers draw the masks that a program with gradients does."""

    def start(layer, *_):  # On the first part to run, as hooks of the layer itself may lie outside its checkpoint.
        draws.update(seed=None, sites=itertools.count())
        if layer.training and any(x.p for x in layer.modules() if isinstance(x, torch.nn.Dropout) and x in used):
            draws["seed"] = new_seed(next(layer.parameters()).device)

    def drop(module, x):
        if draws["seed"] is None or not module.p:
            return x
        return x * factors(draws["seed"], next(draws["sites"]), levels_of(module.p), x.shape).to(x.dtype)

    draws, used = {}, set()
    for layer in (x for x in stock.modules() if isinstance(x, GradientCheckpointingLayer)):
        first = getattr(layer, "input_layernorm", None) or next(
            x for x in layer.modules() if x is not layer and not isinstance(x, torch.nn.ModuleList)
        )
        first.register_forward_pre_hook(functools.partial(start, layer))
        for name, module in layer.named_modules():
            if isinstance(module, torch.nn.Dropout) and not name.endswith(("self.dropout", "attn_dropout")):
                module.forward = functools.partial(drop, module)
                used.add(module)
    return stock


def text(device, rows=2, length=12, padded=True):
    tokens = torch.randint(tiny_models.FIRST_TOKEN, tiny_models.LAST_TOKEN, (rows, length), device=device)
    mask = torch.ones_like(tokens)
    if padded:
        mask[1:, length * 3 // 4 :] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def counts(model, use="forward"):
    return patch_report(model).replays[use]


def assert_same_output(ours, expected, tolerance=1e-4):
    (structure, leaves), (expected_structure, expected_leaves) = flatten(ours), flatten(expected)
    assert structure == expected_structure
    for x, y in zip(leaves, expected_leaves, strict=True):
        if isinstance(y, torch.Tensor):
            torch.testing.assert_close(x, y, atol=tolerance, rtol=tolerance)
        else:
            assert x == y


@torch.no_grad()
def compare(ours, stock, make_inputs, calls=WARM_UP + 2):
    """On new inputs each time. Returns how many of the calls replayed."""
    before = counts(ours).replayed
    for _ in range(calls):
        inputs = make_inputs()
        assert_same_output(ours(**inputs), stock(**inputs))
    return counts(ours).replayed - before


def ragged(device, lengths=(24, 7, 1, 12), side="right"):
    """A batch that is largely padding."""
    inputs = text(device, len(lengths), max(lengths))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(device)
    return inputs | {"attention_mask": mask if side == "right" else mask.flip(1)}


def packed_calls(model):
    """How many calls of its layers have run on real tokens alone."""
    return patch_report(model).programs.packed
