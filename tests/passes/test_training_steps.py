"""Training steps: every gradient against stock's, under the same seed."""

import copy
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from calls import idle_entries
from fastpatch import patch_model
from fastpatch.compat import modeling
from fastpatch.graphs import recording
from fastpatch.passes import node
from pass_cases import TRAINING_WARM_UP, WARM_UP, assert_same_output, counts, pair, text, with_seeded_masks
from steps import assert_gradients_as_accurate, whole


@pytest.fixture
def eager_backwards(monkeypatch):
    """Has an item for each backward pass that was not replayed, though its forward pass was."""
    passes, eagerly = [], node._Link._eagerly
    monkeypatch.setattr(node._Link, "_eagerly", lambda *arguments: (passes.append(1), eagerly(*arguments))[1])
    return passes


def trainable(*arguments, has_programs=True, **options):
    ours, stock = (model.train() for model in pair(*arguments, **options))
    return ours, with_seeded_masks(stock) if has_programs else stock


def batch(device, **options):
    inputs = text(device, **options)
    return inputs | {"labels": inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)}


def plain_step(model, inputs):
    (loss := model(**inputs).loss).backward()
    return loss


def gradients(model):
    return {name: whole(x.grad) for name, x in model.named_parameters() if x.grad is not None}


def compare(ours, stock, make_inputs, step=plain_step, steps=TRAINING_WARM_UP + 2):
    """Both models learn in the last steps. Returns how many forward passes replayed."""
    before = counts(ours, "training").replayed
    for seed in range(steps):
        torch.manual_seed(seed)
        inputs, outcomes = make_inputs(), []
        if seed < steps - 5:
            step(ours, inputs)
            continue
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
def test_steps_with_dropout(device, model_type, head, padded, eager_backwards):
    ours, stock = trainable(device, model_type, head)
    replayed = compare(ours, stock, lambda: batch(device, padded=padded))
    assert replayed == 2 and not eager_backwards


def test_dropout_draws_fresh_masks_and_repeats_under_a_seed(device):
    ours, inputs = trainable(device, head="ForMaskedLM")[0], batch(device)
    losses = []
    for _ in range(2):
        torch.manual_seed(3)
        losses.append([plain_step(ours, inputs).item() for _ in range(TRAINING_WARM_UP + 2)])
    assert counts(ours, "training").replayed == TRAINING_WARM_UP + 4 and len(set(losses[1])) == TRAINING_WARM_UP + 2
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("fused_loss", [False, True])
def test_an_encoder_decoder(device, fused_loss, eager_backwards):
    ours, stock = trainable(device, "t5", "ForSeq2SeqLM", patch={"fused_loss": fused_loss}, dropout_rate=0.0)
    ours.config.decoder_start_token_id = stock.config.decoder_start_token_id = 0
    calls = 2 if fused_loss else 1  # under the fused loss, the encoder's and the decoder's count apart
    assert (
        compare(ours, stock, lambda: batch(device)) == 2 * calls
        and counts(ours, "training").recordings == 2
        and not eager_backwards
    )


def test_shapes_take_turns_in_one_pool(device, eager_backwards):
    ours, stock = trainable(device, head="ForMaskedLM")
    lengths = itertools.cycle([24, 16, 32])
    assert (
        compare(ours, stock, lambda: batch(device, rows=8, length=next(lengths)), steps=6 * TRAINING_WARM_UP) > 6
        and not eager_backwards
    )
    (workspace,) = idle_entries(ours.bert.encoder.forward.graphs["training"])
    assert len(workspace.passes) == 3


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


def hooks_the_logits(model, inputs):
    output = model(**inputs)
    output.logits.retain_grad()
    output.logits.register_hook(lambda gradient: gradient / 10)
    output.loss.backward()
    return output.logits.grad


def updates_a_buffer_before_backward(model, inputs):
    """As a queue of negatives is."""
    output, positions = model(**inputs), model.bert.embeddings.position_ids
    model.bert.embeddings.position_ids = positions.flip(1)
    (loss := output.loss + output.logits.square().mean()).backward()
    model.bert.embeddings.position_ids = positions
    return loss


def changes_the_model_before_backward(model, inputs):
    logits = model(**inputs).logits
    model.eval()
    (loss := logits.square().mean()).backward()
    model.train()
    return loss


def clamps_a_bias_before_backward(model, inputs):
    loss = model(**inputs).loss
    with torch.no_grad():
        model.bert.encoder.layer[0].output.dense.bias.clamp_(-9, 9)
    loss.backward()
    return loss


def penalises_on_detached_weights(model, inputs):
    weights = {name: x.detach().requires_grad_() for name, x in model.named_parameters()}
    loss = torch.func.functional_call(model, weights, (), inputs).loss
    first = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
    second = torch.autograd.grad(sum(x.square().sum() for x in first), list(weights.values()))
    for weight, gradient in zip(model.parameters(), second, strict=True):
        weight.grad = gradient / 100
    return loss


def batches_gradients(model, inputs):
    sums, weight = model(**inputs).logits.mean((1, 2)), model.bert.embeddings.LayerNorm.weight
    (rows,) = torch.autograd.grad(sums, weight, torch.eye(2, device=sums.device), is_grads_batched=True)
    weight.grad = rows[0]
    return rows


@pytest.mark.parametrize(
    ("step", "is_eager"),
    [
        (accumulates, 0),
        (two_forwards, 0),
        (drops_a_forward, 0),
        (evaluates_in_between, 0),
        (refills_its_inputs, 0),
        (uses_the_logits_too, 0),
        (hooks_the_logits, 0),
        (updates_a_buffer_before_backward, 0),
        (changes_the_model_before_backward, 0),
        (clamps_a_bias_before_backward, 0),
        (retains_the_graph, 1),
        (penalises_the_gradient, 1),
        (penalises_on_detached_weights, 1),
        (batches_gradients, 1),
    ],
)
def test_other_training_loops(device, step, is_eager, eager_backwards):
    ours, stock = trainable(device, head="ForMaskedLM", patch={"kinds": []}, has_programs=False)
    for model in ours, stock:  # a hook must see each gradient once
        model.set_attn_implementation("eager")  # which has a second derivative
        model.cls.predictions.transform.dense.weight.register_hook(lambda gradient: 2 * gradient)
    assert compare(ours, stock, lambda: batch(device), step, steps=TRAINING_WARM_UP + 5) >= 5
    assert bool(eager_backwards) == is_eager


def pools(model, inputs):
    (loss := model(**inputs).last_hidden_state.sin().mean()).backward()
    return loss


def test_an_unused_weight_gets_no_gradient_and_its_hook_no_call(device, eager_backwards):
    ours, stock = trainable(device)
    assert compare(ours, stock, lambda: text(device), pools) == 2 and not eager_backwards
    ours.pooler.dense.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    assert compare(ours, stock, lambda: text(device), pools, steps=1) == 1


def test_a_step_without_a_mask_draws_stocks_dropout(device):
    """Older transformers make a mask in a capture, which takes a GPU's attention to a kernel with other draws."""
    ours, stock = trainable(device, head="ForMaskedLM")
    replayed = compare(ours, stock, lambda: {k: x for k, x in batch(device).items() if k != "attention_mask"})
    assert replayed or "differs from an eager one" in counts(ours, "training").verdict


def test_graphs_outlive_a_step_that_ends_as_garbage(device):
    ours, stock = trainable(device, head="ForMaskedLM")
    assert compare(ours, stock, lambda: batch(device)) == 2
    link = ours.bert(**text(device)).last_hidden_state.grad_fn.link
    link.cycle, graph = link, weakref.ref(link.step.graph)
    del link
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
        lambda model: model.bert.encoder.layer[0].requires_grad_(False),
        lambda model: setattr(model.bert.encoder.layer[0].output.dropout, "p", 0.5),
        lambda model: model.bert.encoder.layer[0].output.register_full_backward_pre_hook(lambda _, x: (2 * x[0],)),
    ],
)
def test_a_change_to_the_model_is_followed(device, change):
    ours, stock = trainable(device, head="ForMaskedLM", hidden_dropout_prob=0.0)
    assert compare(ours, stock, lambda: batch(device), steps=TRAINING_WARM_UP + 1) == 1
    change(ours), change(stock)
    assert compare(ours, stock, lambda: batch(device), steps=2) == 0


def test_what_stock_refuses_is_refused(device):
    ours, stock = trainable(device, head="ForMaskedLM")
    assert compare(ours, stock, lambda: batch(device), steps=TRAINING_WARM_UP + 1) == 1
    changed, freed = ours(**batch(device)).loss, plain_step(ours, batch(device))
    with pytest.raises(RuntimeError, match="second time"):
        freed.backward()
    torch.optim.SGD(ours.bert.encoder.parameters(), lr=0.01).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        changed.backward()


@pytest.mark.parametrize("use", ["cache", "both", "hook"])
def test_gradients_through_the_cache(device, use):
    def step(model, inputs):
        output, seen = model(**inputs, use_cache=True), []
        layer = modeling.cache_among(output).layers[0]
        keys = layer.values if use == "cache" else layer.keys
        if use == "hook":
            keys.register_hook(lambda gradient: seen.append(gradient) or 3 * gradient)
            keys.retain_grad()
            output.loss.backward()
            return torch.stack([*seen, keys.grad])
        (loss := keys.square().mean() + (output.loss if use == "both" else 0)).backward()
        return loss

    assert compare(*trainable(device, "llama", "ForCausalLM"), lambda: batch(device), step) == 2


@pytest.mark.filterwarnings("ignore:fastpatch.*its gradient")
def test_a_gradient_penalty_under_sdpas_plain_maths(device):
    def step(model, inputs):
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(**inputs).loss
        (gradient,) = torch.autograd.grad(loss, model.bert.embeddings.LayerNorm.weight, create_graph=True)
        (loss + gradient.square().sum()).backward()
        return loss

    assert compare(*trainable(device, head="ForMaskedLM"), lambda: batch(device), step) == 2


@pytest.mark.filterwarnings("ignore:fastpatch is using PyTorch")
@pytest.mark.parametrize("step", [retains_the_graph, batches_gradients])
def test_an_eager_backward_pass_repeats_the_replays_dropout(device, step):
    assert compare(*trainable(device, head="ForMaskedLM"), lambda: batch(device), step) == 2


def test_a_sum_of_losses_keeps_no_batch(device):
    ours, total, batches = trainable(device, "llama", "ForCausalLM")[0], 0, []
    for _ in range(TRAINING_WARM_UP + 3):
        inputs = batch(device)
        total += plain_step(ours, inputs)
        batches.append(weakref.ref(inputs["attention_mask"].untyped_storage()))
    del inputs
    assert counts(ours, "training").replayed == 3 and not any(storage() for storage in batches)
    assert len(idle_entries(ours.model.forward.graphs["training"])) == 1


def test_switching_to_evaluation_and_checkpointing_and_back_records_nothing_new(device):
    ours, stock = trainable(device, "llama", "ForCausalLM")
    ours.gradient_checkpointing_enable(), stock.gradient_checkpointing_enable()
    assert compare(ours, stock, lambda: batch(device)) == 2
    for _ in range(3):
        ours.eval().gradient_checkpointing_disable()
        ours.generate(**text(device, padded=False), max_new_tokens=5, min_new_tokens=5)
        ours.train().gradient_checkpointing_enable()
        assert compare(ours, stock, lambda: batch(device), steps=1) == 1
    assert counts(ours, "training").recordings == counts(ours, "generate").recordings == 1


@pytest.mark.gpu
def test_recording_leaves_the_hosts_random_numbers_to_other_threads(monkeypatch):
    ours, drawn, record = trainable("cuda", head="ForMaskedLM")[0], [], recording.record

    def draw_and_record(*arguments):
        with ThreadPoolExecutor(1) as thread:
            drawn.append(thread.submit(lambda: torch.rand(()).item()).result())
        return record(*arguments)

    monkeypatch.setattr(recording, "record", draw_and_record)
    for _ in range(TRAINING_WARM_UP + 1):
        plain_step(ours, batch("cuda"))
    drawn += torch.rand(4).tolist()
    assert counts(ours, "training").replayed == 1 and len(set(drawn)) == 6


def test_a_default_device_keeps_programs_and_replay(device):
    ours, stock = trainable(device, head="ForMaskedLM")
    with torch.device(device):
        assert compare(ours, stock, lambda: batch(device)) == 2


def test_a_checkpoint_around_the_whole_model(device):
    def step(model, inputs):
        (loss := checkpoint(lambda: model(**inputs).loss, use_reentrant=False)).backward()
        return loss

    assert compare(*trainable(device, head="ForMaskedLM"), lambda: batch(device), step) == 0


def test_a_trained_tensor_that_is_no_parameter(device):
    class Scaled(transformers.LlamaModel):
        def forward(self, **inputs):
            return transformers.modeling_outputs.BaseModelOutput(super().forward(**inputs)[0] * self.scale)

    stock = Scaled(pair(device, "llama")[1].config).to(device).train()
    stock.scale = torch.ones(128, device=device, requires_grad=True)
    ours = patch_model(copy.deepcopy(stock))
    assert compare(ours, stock, lambda: text(device), pools) == 0
    ours.scale.grad = stock.scale.grad = None
    compare(ours, stock, lambda: text(device), pools, steps=1)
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

    assert compare(ours, stock, lambda: text(device), step, steps=TRAINING_WARM_UP + 2) == 2


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_step_without_a_mask_replays_though_a_capture_builds_one(device, model_type):
    ours, stock = trainable(device, model_type, "ForCausalLM")

    def tokens_alone():
        return dict.fromkeys(("input_ids", "labels"), text(device)["input_ids"])

    assert compare(ours, stock, tokens_alone), counts(ours, "training")


def test_fsdp2_runs_eagerly(device, one_rank):
    ours, stock = (fully_shard(x, mesh=one_rank) for x in trainable(device, head="ForMaskedLM"))
    assert compare(ours, stock, lambda: batch(device)) == 0


def test_trainer_with_accumulation_clipping_and_evaluation(device, tmp_path):
    rows = [{name: x[0] for name, x in batch("cpu").items()} for _ in range(56)]
    for row in rows:
        row["attention_mask"][-2:] = 0
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 7, "max_steps": 14, "optim": "sgd", "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=device == "cpu", save_strategy="no", disable_tqdm=True, **settings
    )
    ours, stock = pair(device, head="ForMaskedLM")
    for model in ours, with_seeded_masks(stock):
        transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:24]).train()
    assert_same_output(dict(ours.state_dict()), dict(stock.state_dict()))
    assert (counts(ours, "training").replayed, counts(ours).replayed) == (28 - TRAINING_WARM_UP, 24 - WARM_UP)
