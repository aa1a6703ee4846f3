"""Training steps: every gradient against stock's, under the same seed."""

import copy
import gc
import itertools
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from fastpatch import patch_model
from fastpatch.passes import entry, node
from pass_cases import TRAINING_WARM_UP, assert_same_output, counts, pair, text
from steps import assert_gradients_as_accurate, whole


@pytest.fixture
def recomputed(monkeypatch):
    """Has an item for each backward pass that was not replayed, though its forward pass was."""
    passes, recompute = [], node._Backward._recompute
    monkeypatch.setattr(node._Backward, "_recompute", lambda *arguments: (passes.append(1), recompute(*arguments))[1])
    return passes


def trainable(*arguments, **options):
    return [model.train() for model in pair(*arguments, **options)]


def batch(device, **options):
    inputs = text(device, **options)
    return inputs | {"labels": inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)}


def plain_step(model, inputs):
    (loss := model(**inputs).loss).backward()
    return loss


def gradients(model):
    return {name: whole(x.grad) for name, x in model.named_parameters() if x.grad is not None}


def compare(ours, stock, make_inputs, step=plain_step, steps=TRAINING_WARM_UP + 2):
    """Both models learn. Returns how many forward passes replayed."""
    before = counts(ours, "training").replayed
    for seed in range(steps):
        torch.manual_seed(seed)
        inputs, outcomes = make_inputs(), []
        for model in ours, stock:
            torch.manual_seed(seed)
            model.zero_grad()
            loss = step(model, inputs).detach()
            outcomes.append((loss, gradients(model), torch.rand(2, device=loss.device)))
            torch.optim.SGD(model.parameters(), lr=0.01).step()
        assert outcomes[1][1]
        torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-3)
    return counts(ours, "training").replayed - before


@pytest.mark.parametrize(("model_type", "head"), [("bert", "ForMaskedLM"), ("llama", "ForCausalLM")])
@pytest.mark.parametrize("padded", [False, True])
def test_steps_with_dropout(device, model_type, head, padded, recomputed):
    ours, stock = trainable(device, model_type, head)
    replayed = compare(ours, stock, lambda: batch(device, padded=padded))
    # Without padding, a GPU's eager attention is another kernel, whose dropout may not be the graph's.
    assert (replayed == 2 or (device, model_type, padded) == ("cuda", "bert", False)) and not recomputed


def test_dropout_draws_fresh_masks_and_repeats_under_a_seed(device):
    ours, inputs = trainable(device, head="ForMaskedLM")[0], batch(device)
    losses = []
    for _ in range(2):
        torch.manual_seed(3)
        losses.append([plain_step(ours, inputs).item() for _ in range(TRAINING_WARM_UP + 2)])
    assert counts(ours, "training").replayed == 7 and len(set(losses[1])) == TRAINING_WARM_UP + 2
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("fused_loss", [False, True])
def test_an_encoder_decoder(device, fused_loss, recomputed):
    ours, stock = trainable(device, "t5", "ForSeq2SeqLM", patch={"fused_loss": fused_loss}, dropout_rate=0.0)
    ours.config.decoder_start_token_id = stock.config.decoder_start_token_id = 0
    passes = 2 if fused_loss else 1  # under the fused loss, the encoder and the decoder replay apart
    assert compare(ours, stock, lambda: batch(device), steps=5) == 2 * passes and not recomputed


def test_shapes_take_turns_in_one_pool(device, recomputed):
    ours, stock = trainable(device, head="ForMaskedLM")
    lengths = itertools.cycle([24, 16, 32])
    assert compare(ours, stock, lambda: batch(device, rows=8, length=next(lengths)), steps=15) == 6 and not recomputed
    (lease,) = entry.installed_on(ours)._graphs["training", True].shelf._idle
    assert len(lease.entry.passes) == 3


@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_lora_with_checkpointing(device, fused_loss, reentrant):
    def adapted(model):
        torch.manual_seed(0)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        config = peft.LoraConfig("CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    ours, stock = map(adapted, pair(device, "llama", "ForCausalLM", patch={"fused_loss": fused_loss}))
    assert compare(ours, stock, lambda: batch(device)) == (0 if reentrant else 2), counts(ours, "training")


def test_checkpointing_with_dropout_runs_eagerly(device):
    ours, stock = trainable(device, head="ForMaskedLM")
    ours.gradient_checkpointing_enable(), stock.gradient_checkpointing_enable()
    assert compare(ours, stock, lambda: batch(device)) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaled_loss(device, dtype):
    ours, stock = trainable(device, "llama", "ForCausalLM")
    exact = copy.deepcopy(stock)
    for _ in range(TRAINING_WARM_UP + 1):
        inputs = batch(device)
        for model in ours, stock, exact:
            model.zero_grad()
            with torch.autocast(device, dtype, enabled=model is not exact):
                loss = model(**inputs).loss
            loss *= 256
            loss.backward()
    assert counts(ours, "training").replayed == 1
    assert_gradients_as_accurate(*map(gradients, (ours, stock, exact)), dtype)


def accumulates(model, inputs):
    return sum(plain_step(model, {name: x.roll(shift, 0) for name, x in inputs.items()}) for shift in range(2))


def two_forwards(model, inputs):
    (loss := model(**inputs).loss * model(**{name: x.flip(0) for name, x in inputs.items()}).loss).backward()
    return loss


def drops_a_forward(model, inputs):
    model(**inputs)
    return plain_step(model, inputs)


def refills_its_inputs(model, inputs):
    inputs = copy.deepcopy(inputs)
    logits = model(**inputs).logits
    inputs["attention_mask"].zero_()
    (loss := logits.square().mean()).backward()
    return loss


def evaluates_in_between(model, inputs):
    loss = model(**inputs).loss
    with torch.no_grad():
        model.eval()(**inputs), model.train()
    loss.backward()
    return loss


def uses_the_logits_too(model, inputs):
    output = model(**inputs)
    (loss := output.loss + output.logits.square().mean()).backward()
    return loss


def retains_the_graph(model, inputs):
    output = model(**inputs)
    output.loss.backward(retain_graph=True)
    output.logits.square().mean().backward()
    return output.loss


def penalises_the_gradient(model, inputs):
    loss = model(**inputs).loss
    (gradient,) = torch.autograd.grad(loss, model.bert.embeddings.LayerNorm.weight, create_graph=True)
    (loss + gradient.square().sum()).backward()
    return loss


@pytest.mark.parametrize(
    ("step", "recomputes"),
    [
        (accumulates, 0),
        (two_forwards, 0),
        (drops_a_forward, 0),
        (evaluates_in_between, 0),
        (refills_its_inputs, 1),
        (uses_the_logits_too, 1),
        (retains_the_graph, 1),
        (penalises_the_gradient, 2),
    ],
)
def test_other_training_loops(device, step, recomputes, recomputed):
    ours, stock = trainable(device, head="ForMaskedLM", patch={"kinds": []})
    for model in ours, stock:  # a hook must see each gradient once
        model.set_attn_implementation("eager")  # which has a second derivative
        model.cls.predictions.transform.dense.weight.register_hook(lambda gradient: 2 * gradient)
    assert (
        compare(ours, stock, lambda: batch(device), step, steps=TRAINING_WARM_UP + 5) and len(recomputed) == recomputes
    )


def pools(model, inputs):
    (loss := model(**inputs).last_hidden_state.sin().mean()).backward()
    return loss


def test_an_unused_weight_gets_no_gradient_and_its_hook_no_call(device, recomputed):
    ours, stock = trainable(device)
    assert compare(ours, stock, lambda: text(device), pools) == 2 and not recomputed
    ours.pooler.dense.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    assert compare(ours, stock, lambda: text(device), pools, steps=1) == 0


def test_a_step_without_a_mask_draws_stocks_dropout(device):
    """Older transformers make a mask in a capture, which takes a GPU's attention to a kernel with other draws."""
    ours, stock = trainable(device, head="ForMaskedLM")
    replayed = compare(ours, stock, lambda: {k: x for k, x in batch(device).items() if k != "attention_mask"})
    assert replayed or "differs from an eager one" in counts(ours, "training").verdict


def test_graphs_outlive_a_step_that_ends_as_garbage(device):
    ours, stock = trainable(device, head="ForMaskedLM")
    assert compare(ours, stock, lambda: batch(device)) == 2
    backward = ours(**batch(device)).loss.grad_fn.backward_pass
    backward.cycle, graph = backward, weakref.ref(backward._hold.entry.graph)
    del backward
    gc.collect()
    assert graph() is not None
    assert compare(ours, stock, lambda: batch(device), steps=2) == 2


def test_inputs_get_their_gradients_through_a_frozen_model(device):
    ours, stock = (model.requires_grad_(False) for model in trainable(device))
    mask = torch.ones(2, 6, dtype=torch.long, device=device).tril(4)
    for seed in range(TRAINING_WARM_UP + 1):
        x, found = torch.randn(2, 6, 128, device=device, requires_grad=True), []
        for model in ours, stock:
            torch.manual_seed(seed)
            found += torch.autograd.grad(model(inputs_embeds=x * 2, attention_mask=mask)[0].sin().sum(), x)
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
    assert counts(ours, "training").replayed == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.bert.embeddings.requires_grad_(False),
        lambda model: setattr(model.bert.embeddings.dropout, "p", 0.5),
        lambda model: model.cls.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],)),
    ],
)
def test_a_change_to_the_model_is_followed(device, change):
    ours, stock = trainable(device, head="ForMaskedLM")
    assert compare(ours, stock, lambda: batch(device), steps=TRAINING_WARM_UP + 1) == 1
    change(ours), change(stock)
    assert compare(ours, stock, lambda: batch(device), steps=2) == 0


def test_what_stock_refuses_is_refused(device):
    ours, stock = trainable(device, head="ForMaskedLM")
    assert compare(ours, stock, lambda: batch(device), steps=TRAINING_WARM_UP + 1) == 1
    changed, freed = ours(**batch(device)).loss, plain_step(ours, batch(device))
    with pytest.raises(RuntimeError, match="second time"):
        freed.backward()
    torch.optim.SGD(ours.parameters(), lr=0.01).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        changed.backward()


def test_a_forward_pass_is_not_run_again_on_a_changed_model(device):
    ours, stock = trainable(device, head="ForMaskedLM")
    assert compare(ours, stock, lambda: batch(device), steps=TRAINING_WARM_UP + 1) == 1
    logits = ours(**batch(device)).logits
    ours.eval()
    with pytest.raises(RuntimeError, match="the model has changed since"):
        logits.sum().backward()


def test_a_checkpoint_around_the_whole_model(device):
    def step(model, inputs):
        (loss := checkpoint(lambda: model(**inputs).loss, use_reentrant=False)).backward()
        return loss

    assert compare(*trainable(device, head="ForMaskedLM"), lambda: batch(device), step) == 0


def test_a_trained_tensor_that_is_no_parameter(device):
    class Scaled(transformers.BertModel):
        def forward(self, **inputs):
            return transformers.modeling_outputs.BaseModelOutput(super().forward(**inputs)[0] * self.scale)

    stock = Scaled(pair(device)[1].config).to(device).train()
    stock.scale = torch.ones(128, device=device, requires_grad=True)
    ours = patch_model(copy.deepcopy(stock))
    assert compare(ours, stock, lambda: text(device), pools) == 0
    torch.testing.assert_close(ours.scale.grad, stock.scale.grad)
    assert "neither an input nor" in counts(ours, "training").verdict


@pytest.fixture
def one_rank(device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh(device, (1,))
    dist.destroy_process_group()


def test_ddp_with_an_unused_weight(device, one_rank):
    ours, stock = (torch.nn.parallel.DistributedDataParallel(x, find_unused_parameters=True) for x in trainable(device))

    def step(model, inputs):
        output = model(**inputs)
        (loss := output.last_hidden_state.sin().mean() + output.pooler_output.mean()).backward()
        return loss

    assert compare(ours, stock, lambda: text(device), step, steps=2 * TRAINING_WARM_UP + 1) == 2


def test_fsdp2_runs_eagerly(device, one_rank):
    ours, stock = (fully_shard(x, mesh=one_rank) for x in trainable(device, head="ForMaskedLM"))
    assert compare(ours, stock, lambda: batch(device)) == 0


def test_trainer_with_accumulation_clipping_and_evaluation(device, tmp_path):
    rows = [{name: x[0] for name, x in batch("cpu").items()} for _ in range(24)]
    for row in rows:
        row["attention_mask"][-2:] = 0
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 3, "max_steps": 6, "optim": "sgd", "learning_rate": 0.05}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=device == "cpu", save_strategy="no", disable_tqdm=True, **settings
    )
    ours, stock = pair(device, head="ForMaskedLM")
    for model in ours, stock:
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8]).train()
    assert_same_output(dict(ours.state_dict()), dict(stock.state_dict()))
    assert (counts(ours, "training").replayed, counts(ours).replayed) == (9, 6)
