"""What bench counts toward the limit, against sums made from the shapes."""

from functools import partial

import pytest
import torch

from fastpatch.cli import limit
from fastpatch.cli.greedy import greedy_tokens
from support import tiny

PROMPT = {"input_ids": torch.arange(10, 18)[None]}


def nbytes(*modules):
    return sum(weight.nbytes for module in modules for weight in module.parameters())


def step_bytes(model):
    return limit.of_a_step(model, partial(greedy_tokens, model, PROMPT, 2), copy_speed=1).weight_bytes


def test_a_step_reads_one_row_of_the_embeddings():
    model = tiny("llama")
    table = model.get_input_embeddings().weight
    assert step_bytes(model) == nbytes(model) - table.nbytes + table[0].nbytes


def test_a_step_reads_neither_the_encoder_nor_what_projects_it():
    model = tiny("t5")
    crossed = [block.layer[1].EncDecAttention for block in model.decoder.block]
    unread = nbytes(*(x.k for x in crossed), *(x.v for x in crossed))
    assert step_bytes(model) == pytest.approx(nbytes(model.decoder) - unread, rel=1e-3)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_a_step_reads_the_chosen_experts(implementation):
    model = tiny("mixtral", num_experts_per_tok=1)
    model.set_experts_implementation(implementation)
    unread = nbytes(model.get_input_embeddings()) + 3 / 4 * nbytes(*(x.mlp.experts for x in model.model.layers))
    assert step_bytes(model) == pytest.approx(nbytes(model) - unread, rel=1e-3)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_flops_of_a_forward(attention):
    model = tiny("bert", is_decoder=False).bert
    model.set_attn_implementation(attention)
    found = limit.of_a_forward(model, torch.no_grad()(partial(model, **PROMPT)), copy_speed=1, matmul_speed=1)
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, torch.nn.Linear))
    assert found.flops == 2 * 8 * weights + len(model.encoder.layer) * 4 * 8 * 8 * model.config.hidden_size
