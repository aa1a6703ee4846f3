"""Forwards without gradients, against stock."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import accelerate
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.utils.output_capturing import capture_outputs

from calls import assert_same, idle_entries
from fastpatch import patch_model, unpatch_model
from fastpatch.graphs import memory, payoff, recording
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.passes import entry
from fastpatch.passes.graphs import Workspace
from pass_cases import WARM_UP, assert_same_output, compare, counts, pair, text
from support import assert_as_accurate, tiny, word_tokenizer
from tape import as_torchs


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], recording.record
    monkeypatch.setattr(recording, "record", lambda *arguments: (made.append(1), record(*arguments))[1])
    return made


def at_lengths(ours, stock, lengths):
    """Returns how many of the calls replayed."""
    remaining = iter(lengths)
    return compare(ours, stock, lambda: text(ours.device, length=next(remaining)), calls=len(lengths))


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("bert", ""),
        ("roberta", "ForSequenceClassification"),
        ("modernbert", "ForMaskedLM"),
        ("mpnet", ""),
        ("llama", "ForCausalLM"),
        ("qwen3", "ForSequenceClassification"),
        ("lfm2", "ForCausalLM"),
        ("t5", "ForTextEncoding"),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_text_models(device, model_type, head, padded):
    ours, stock = pair(device, model_type, head, pad_token_id=0)
    assert compare(ours, stock, lambda: text(device, padded=padded), calls=WARM_UP + 3), counts(ours)


def test_images(device):
    ours, stock = pair(device, "vit", "ForImageClassification", image_size=32)
    assert compare(ours, stock, lambda: {"pixel_values": torch.randn(2, 3, 32, 32, device=device)}) == 2


def test_speech(device):
    ours, stock = pair(device, "whisper", "ForSpeechSeq2Seq", max_source_positions=20)

    def inputs():
        features = torch.randn(2, 80, 40, device=device)
        return {"input_features": features, "decoder_input_ids": text(device)["input_ids"]}

    assert compare(ours, stock, inputs) == 2


@pytest.mark.parametrize("options", [{"return_dict": False}, {"output_hidden_states": True}])
def test_other_outputs(device, options):
    ours, stock = pair(device)
    assert compare(ours, stock, lambda: text(device) | options) == 2


@pytest.mark.parametrize("mode", ["bf16", "autocast"])
@pytest.mark.parametrize("padded", [False, True])
@torch.inference_mode()
def test_a_call_has_the_same_bits_before_and_after_its_shape_is_recorded(device, mode, padded):
    ours, stock = pair(device, "qwen3", dtype=torch.bfloat16 if mode == "bf16" else torch.float32)
    inputs = text(device, length=20, padded=padded)
    exact = copy.deepcopy(stock).float()(**inputs)[0]
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        first, *later = (ours(**inputs)[0] for _ in range(WARM_UP + 2))
        assert_as_accurate(first, stock(**inputs)[0], exact, torch.bfloat16)
    assert all(torch.equal(x, first) for x in later) and counts(ours).replayed == 2


def rounds_otherwise_without_padding(self, input_ids, attention_mask):
    x = self.embeddings(input_ids)
    return x * 7 / 7 if torch.cuda.is_current_stream_capturing() or not attention_mask.all() else x


@pytest.mark.parametrize("is_recorded_with_padding", [False, True])
def test_no_call_replays_a_graph_that_would_change_its_bits(device, is_recorded_with_padding):
    ours, stock = with_forward(device, as_torchs(rounds_otherwise_without_padding))
    replays = compare(ours, stock, lambda: text(device, padded=is_recorded_with_padding))
    assert replays == 2 * is_recorded_with_padding
    assert compare(ours, stock, lambda: text(device, padded=False), calls=1) == 0
    assert any("round otherwise" in reason for reason in counts(ours).unreplayed)


def test_a_call_that_never_recurs_records_nothing(device, recordings):
    ours, stock = pair(device)
    rows = iter(range(1, 99))
    assert compare(ours, stock, lambda: text(device, rows=next(rows))) == 0 and not recordings


@torch.no_grad()
def test_outputs_are_the_callers(device):
    ours, stock = pair(device, "llama", "ForCausalLM")
    inputs = [text(device) for _ in range(WARM_UP + 3)]
    outputs = [ours(**x) for x in inputs]
    assert counts(ours).replayed == 3
    for x, output in zip(inputs, outputs, strict=True):
        assert_same_output(output, stock(**x))


@pytest.mark.parametrize(
    ("model_type", "head"),
    [("bert", ""), ("roberta", "ForMaskedLM"), ("llama", "ForCausalLM"), ("t5", "ForTextEncoding")],
)
def test_the_graphs_of_many_lengths_share_their_memory_but_not_their_outputs(device, model_type, head):
    ours, stock = pair(device, model_type, head)
    for length in 20, 30, 7:
        at_lengths(ours, stock, [length] * 2 * WARM_UP)
    inputs, before = [text(device, length=length) for length in (7, 20, 30, 20, 7)], counts(ours).replayed
    with torch.no_grad():
        for x, output in zip(inputs, [ours(**x) for x in inputs], strict=True):
            assert_same_output(output, stock(**x))
    (state,) = vars(ours)["forward"].graphs["forward"].states
    assert counts(ours).replayed == before + 5 and [len(slot.entry) for slot in state.slots] == [3]


def test_a_t5_encoder_replays_with_any_padding_but_a_row_of_nothing_else(device, recordings):
    ours, stock = (model.encoder for model in pair(device, "t5", "ForSeq2SeqLM"))
    assert compare(ours, stock, lambda: text(device, padded=False)) == 2
    assert compare(ours, stock, lambda: text(device), calls=1) == 1 and len(recordings) == 1
    inputs = text(device)
    inputs["attention_mask"][1] = 0
    assert compare(ours, stock, lambda: inputs, calls=1) == 0


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bart"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_call_without_a_mask_replays_with_its_eager_bits_though_a_capture_builds_one(device, model_type, dtype):
    ours, _ = pair(device, model_type, "ForCausalLM", dtype)
    tokens = text(device)["input_ids"]
    with torch.no_grad():
        first, *later = (ours(tokens).logits for _ in range(WARM_UP + 2))
    assert counts(ours).replayed == 2, counts(ours)
    assert all(torch.equal(x, first) for x in later)


@pytest.mark.parametrize("padded", [False, True])
def test_on_torchs_attention_a_call_keeps_its_bits_even_if_that_rules_out_its_graph(device, padded):
    """On transformers 5.17, Gemma 2's soft cap keeps its attention with torch, whose kernel follows the mask."""
    (ours, stock), inputs = pair(device, "gemma2", "ForCausalLM"), text(device, padded=padded)
    with torch.no_grad():
        first, *later = (ours(**inputs) for _ in range(WARM_UP + 2))
        assert_same_output(first, stock(**inputs))
    assert all(torch.equal(x.logits, first.logits) for x in later)
    assert counts(ours).replayed == 2 or (not padded and "round otherwise" in counts(ours).verdict), counts(ours)


def test_inputs_that_a_shift_leaves_alone_wait_for_another_call_to_be_checked(device):
    ours, stock = pair(device)
    inputs = text(device, padded=False)
    assert compare(ours, stock, lambda: inputs | {"input_ids": torch.full_like(inputs["input_ids"], 20)}) == 1


def test_a_kernel_that_the_capture_missed_is_noticed(device):
    def escapes(self, input_ids, attention_mask):
        if not torch.cuda.is_current_stream_capturing():
            unseen[:] = [input_ids.clone()]
        return self.embeddings(unseen[0])

    unseen = []
    ours, stock = with_forward(device, as_torchs(escapes))
    assert compare(ours, stock, lambda: text(device)) == 0 and "differs from an eager one" in counts(ours).verdict


def with_forward(device, forward, dtype=torch.float32):
    stock = type("Custom", (transformers.BertModel,), {"forward": forward})(pair(device)[1].config)
    stock = stock.to(device, dtype).eval()
    return patch_model(copy.deepcopy(stock), kinds=[]), stock


def branches(self, input_ids, attention_mask):
    return self.embeddings(input_ids) * (2 if attention_mask.all() else 3)


def test_a_branch_on_a_value_is_checked_by_each_replay(device):
    ours, stock = with_forward(device, branches)
    assert compare(ours, stock, lambda: text(device)) == 2
    assert compare(ours, stock, lambda: text(device, padded=False), calls=1) == 0


def counts_calls(self, input_ids, attention_mask):
    self.calls = getattr(self, "calls", 0) + 1
    return self.embeddings(input_ids) + self.calls // 5


def changes_its_input(self, input_ids, attention_mask):
    return self.embeddings(input_ids.clamp_(max=100))


def draws_in_python(self, input_ids, attention_mask):
    return self.embeddings(input_ids) + (random.random() > 2)


def returns_an_object(self, input_ids, attention_mask):
    return self.embeddings(input_ids), range(3)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (counts_calls, "keeps state on the model"),
        (changes_its_input, "changes its inputs"),
        (draws_in_python, "uses random (a Random)"),
        (returns_an_object, "returns a range"),
    ],
)
@torch.no_grad()
def test_what_a_graph_would_freeze_runs_eagerly(device, forward, reason):
    ours, stock = with_forward(device, forward)
    for _ in range(WARM_UP + 4):
        inputs = text(device)
        assert torch.equal(ours(**inputs)[0], stock(**inputs)[0])
    assert not counts(ours).replayed and reason in counts(ours).verdict


def tallies_in_a_buffer(self, input_ids, attention_mask):
    self.embeddings.position_ids[0, -1] += input_ids.numel()
    return self.embeddings(input_ids)


def test_a_buffer_is_written_as_stock_writes_it(device):
    ours, stock = with_forward(device, as_torchs(tallies_in_a_buffer))
    assert at_lengths(ours, stock, [12] * (WARM_UP + 3)) == 3
    assert torch.equal(ours.embeddings.position_ids, stock.embeddings.position_ids)


def test_longrope_replays_and_follows_its_switch(device):
    factors = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "original_max_position_embeddings": 22}
    stock = tiny(
        "llama", device, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}
    )
    lengths = [12] * (WARM_UP + 2) + [30] * 2 * WARM_UP + [12, 30] * 2
    assert at_lengths(patch_model(copy.deepcopy(stock)), stock, lengths) >= 2


@torch.no_grad()
def test_running_statistics_are_updated_once_a_call(device):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    stock = transformers.ResNetModel(config).to(device).train()
    ours = patch_model(copy.deepcopy(stock))
    assert compare(ours, stock, lambda: {"pixel_values": torch.randn(2, 3, 16, 16, device=device)}) == 0
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert compare(
        ours.eval(), stock.eval(), lambda: {"pixel_values": torch.randn(2, 3, 16, 16, device=device)}, 2 * WARM_UP
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.pooler.dense.weight.data.mul_(2),
        lambda model: setattr(model.pooler.dense, "weight", torch.nn.Parameter(model.pooler.dense.weight * 2)),
        lambda model: setattr(model.embeddings.LayerNorm, "eps", 0.5),
        lambda model: model.pooler.register_forward_hook(lambda *arguments: arguments[2] * 2),
        lambda model: model.double(),
    ],
)
def test_a_change_to_the_model_is_followed(device, change):
    ours, stock = pair(device, patch={"kinds": []})
    assert compare(ours, stock, lambda: text(device)) == 2
    change(ours), change(stock)
    assert (compare(ours, stock, lambda: text(device), calls=2 * WARM_UP) == 0) == bool(ours.pooler._forward_hooks)


def test_the_models_inside_replay_if_the_whole_cannot(device):
    ours, stock = pair(device, head="ForMaskedLM")
    seen = []
    ours.cls.register_forward_hook(lambda *_: seen.append(1))
    assert compare(ours, stock, lambda: text(device), calls=2 * WARM_UP + 1) > 0 and len(seen) == 2 * WARM_UP + 1


def test_a_model_inside_a_call_that_collects_its_layers_outputs(device):
    class Inner(transformers.BertPreTrainedModel):
        _can_record_outputs: ClassVar = {"hidden_states": torch.nn.Linear}

        def __init__(self, config):
            super().__init__(config)
            self.layer = torch.nn.Linear(4, 4)
            self.post_init()

        def forward(self, x):
            return self.layer(x)

    class Outer(Inner):
        @capture_outputs
        def forward(self, x, **kwargs):
            return transformers.modeling_outputs.BaseModelOutput(self.inner(x) * len(x.nonzero()))

    stock = Outer(pair(device)[1].config)
    stock.inner = Inner(stock.config)
    ours = patch_model(copy.deepcopy(stock.to(device).eval()))
    assert (
        compare(ours, stock, lambda: {"x": torch.rand(3, 4, device=device), "output_hidden_states": True}, 3 * WARM_UP)
        == 0
    )
    assert compare(ours, stock, lambda: {"x": torch.rand(3, 4, device=device)}, 2 * WARM_UP)


def test_dropout_and_gradients_outside_training_run_eagerly(device):
    ours, _ = pair(device)
    with torch.no_grad():
        outputs = [
            ours.train()(input_ids=torch.ones(1, 4, dtype=torch.long, device=device))[0] for _ in range(WARM_UP + 3)
        ]
    assert not torch.equal(*outputs[-2:]) and "dropout or another random step" in counts(ours).verdict
    assert all(ours.eval()(**text(device))[0].requires_grad for _ in range(5))
    assert "torch.no_grad()" in counts(ours, "training").verdict


@torch.no_grad()
def test_a_flop_counter_sees_every_operator(device):
    ours, stock = pair(device, patch={"kinds": []})
    assert compare(ours, stock, lambda: text(device)) == 2
    totals = []
    for model in ours, stock:
        with FlopCounterMode(display=False) as counter:
            model(**text(device))
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


@pytest.mark.parametrize(
    ("name", "timer"),
    [("timed", lambda call, _: (call(), payoff.Timing(0.001, 0.1))), ("replay_seconds", lambda call, _: (call(), 1.0))],
)
def test_a_graph_that_saves_no_time_is_not_kept_but_tried_again(device, monkeypatch, name, timer, recordings):
    ours, stock = pair(device, head="ForMaskedLM")
    with monkeypatch.context() as patch:
        patch.setattr(payoff, name, as_torchs(timer))
        assert compare(ours, stock, lambda: text(device)) == 0 and len(recordings) == (name == "replay_seconds")
    assert "the GPU is its limit" in counts(ours).verdict
    assert compare(ours, stock, lambda: text(device), calls=12 * WARM_UP)


def test_a_graph_past_the_budget_is_not_kept(device, monkeypatch):
    monkeypatch.setattr(memory, "budget", lambda *_: 100)
    ours, stock = pair(device)
    assert compare(ours, stock, lambda: text(device)) == 0 and "would not fit" in counts(ours).verdict


@pytest.fixture
def room_for_one_graph(monkeypatch):
    monkeypatch.setattr(memory, "budget", lambda *_: 3 * 2**30)
    monkeypatch.setattr(Workspace, "nbytes", 2 * 2**30)


def test_two_models_in_turn_do_not_push_each_others_graphs_out(device, room_for_one_graph, recordings):
    pairs = [pair(device, num_hidden_layers=1) for _ in range(2)]
    for _ in range(3 * WARM_UP):
        for ours, stock in pairs:
            compare(ours, stock, lambda: text(device), calls=1)
    assert [counts(ours).replayed for ours, _ in pairs] == [2 * WARM_UP, 0] and len(recordings) == 2


def test_a_graph_that_is_no_longer_used_makes_way(device, room_for_one_graph):
    pairs = [pair(device, num_hidden_layers=1) for _ in range(2)]
    assert all(compare(ours, stock, lambda: text(device), calls=3 * WARM_UP) for ours, stock in pairs * 2)


def test_nothing_is_recorded_on_credit(device, recordings):
    ours, stock = pair(device, num_hidden_layers=1)
    rows = iter([count for count in range(1, 7) for _ in range(WARM_UP - 1)])
    assert compare(ours, stock, lambda: text(device, next(rows), 2), calls=6 * (WARM_UP - 1)) == 0 and not recordings


def test_a_recording_that_has_not_paid_off_raises_the_price_of_the_next(device):
    ours, stock = pair(device, num_hidden_layers=1)
    assert compare(ours, stock, lambda: text(device), calls=WARM_UP) == 0
    report = counts(ours)
    assert (report.recordings, report.saved_seconds) == (1, 0) and report.recording_seconds > 0
    compare(ours, stock, lambda: text(device, rows=3), calls=WARM_UP)
    assert counts(ours).recordings == 1
    assert compare(ours, stock, lambda: text(device), calls=8) == 8 and counts(ours).saved_seconds > 0
    assert compare(ours, stock, lambda: text(device, rows=3), calls=2) == 1


@torch.no_grad()
def test_idle_graphs_make_way_for_a_call_that_runs_out_of_memory(device, monkeypatch):
    ours, stock = pair(device)
    assert compare(ours, stock, lambda: text(device)) == 2
    method = entry.installed_in(ours)[0]
    graphs, forward = method.graphs["forward"], method.__wrapped__

    def needs_the_room(**inputs):
        if idle_entries(graphs):
            raise torch.OutOfMemoryError
        return forward(**inputs)

    monkeypatch.setattr(method, "inner", needs_the_room)
    assert compare(ours, stock, lambda: text(device, rows=5), calls=1) == 0 and not idle_entries(graphs)


def test_threads(device):
    ours, stock = pair(device)

    @torch.no_grad()
    def work(_):
        for _ in range(4 * WARM_UP):
            inputs = text(device)
            assert_same_output(ours(**inputs), stock(**inputs))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert counts(ours).replayed >= 20


@pytest.mark.parametrize(
    ("model_type", "head"), [("llama", "ForCausalLM"), ("gemma2", "ForCausalLM"), ("bart", "ForSeq2SeqLM")]
)
def test_the_prompt_and_the_encoder_of_generate(device, model_type, head):
    ours, stock = pair(device, model_type, head, pad_token_id=0)
    results = [assert_same(ours, stock, new=40)[0].logits for _ in range(6)]
    assert counts(ours).replayed >= 1 + stock.config.is_encoder_decoder
    assert all(torch.equal(torch.stack(logits), torch.stack(results[0])) for logits in results)


@pytest.mark.parametrize("model_type", ["bart", "t5", "marian"])
def test_a_decoders_first_token_replays_in_a_half_type_without_padding(device, model_type):
    ours, inputs = patch_model(tiny(model_type, device, torch.bfloat16)), text(device, rows=1, length=40)
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "output_logits": True, "return_dict_in_generate": True}
    first, *later = (torch.stack(ours.generate(**inputs, **options).logits) for _ in range(8))
    assert all(torch.equal(logits, first) for logits in later)
    assert counts(ours).recordings == 2 and counts(ours).replayed >= 6, counts(ours)


def test_a_pipeline_and_sentence_transformers(device, tmp_path):
    import sentence_transformers

    pair("cpu")[1].save_pretrained(tmp_path), word_tokenizer().save_pretrained(tmp_path)
    texts = [" ".join(f"w{10 + index}" for index in range(length)) for length in [20] * (WARM_UP + 2)]
    encoder = sentence_transformers.SentenceTransformer(
        str(tmp_path), device=device, model_kwargs={"use_kernels": False}
    )
    pipeline = transformers.pipeline(
        "feature-extraction", str(tmp_path), device=device, model_kwargs={"use_kernels": False}
    )
    for model, encode in (encoder, encoder.encode), (pipeline.model, pipeline):
        expected = [torch.as_tensor(encode(x)) for x in texts]
        patch_model(model)
        torch.testing.assert_close([torch.as_tensor(encode(x)) for x in texts], expected, atol=1e-4, rtol=1e-4)
        assert counts(model).replayed == 2


@pytest.mark.parametrize("make_copy", [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_replays_by_itself(device, make_copy):
    ours, stock = pair(device, head="ForMaskedLM", patch={"cuda_graphs": "forward"})
    assert compare(ours, stock, lambda: text(device)) == 2
    twin = make_copy(ours)
    assert compare(twin, stock, lambda: text(device)) == 2 and counts(ours).replayed == 2
    assert "leaves out" in counts(twin, "training").verdict


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_mixed_precision_by_accelerate_and_unpatching_under_it(device, is_wrapped_first, recordings):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    ours, stock = (pair(device, "llama", "ForCausalLM", patch={"kinds": []})[i] for i in (is_wrapped_first, 1))
    ours, stock = accelerator.prepare(ours, stock)
    accelerate.state.AcceleratorState._reset_state(True)
    if is_wrapped_first:
        patch_model(ours, kinds=[])
    assert compare(ours, stock, lambda: text(device) | {"use_cache": False}) == 2
    ours.generate(**text(device, padded=False), max_new_tokens=5, min_new_tokens=5)
    assert counts(ours, "generate").replayed == 1
    unpatch_model(ours), recordings.clear()
    compare(ours, stock, lambda: text(device, rows=3) | {"use_cache": False})
    assert not recordings


def test_unpatching_reaches_a_forward_that_a_wrapper_hides(device, recordings):
    ours, stock = pair(device)
    forward = ours.forward
    ours.forward = lambda **inputs: forward(**inputs)
    unpatch_model(ours)
    assert not forward.is_on and compare(ours, stock, lambda: text(device)) == 0 and not recordings


def test_unpatching_leaves_no_trace_and_a_deleted_model_is_freed(device):
    ours, stock = pair(device, head="ForMaskedLM")
    assert compare(patch_model(ours), stock, lambda: text(device)) == 2
    twin = unpatch_model(copy.deepcopy(ours))
    assert [vars(x).keys() for x in twin.modules()] == [vars(x).keys() for x in stock.modules()]
    weight = weakref.ref(ours.cls.predictions.transform.dense.weight.untyped_storage())
    del ours
    gc.collect()
    assert weight() is None


@torch.no_grad()
def test_compile_and_export_see_the_stock_forward():
    ours, stock = pair("cpu", num_hidden_layers=1)
    inputs = text("cpu")
    torch.compiler.reset()
    for traced in torch.compile(ours, fullgraph=True, backend="eager"), torch.export.export(ours, (), inputs).module():
        torch.testing.assert_close(traced(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize(("value", "error"), [("backward", ValueError), (["forward", 1], TypeError), (1, TypeError)])
def test_a_wrong_cuda_graphs_is_refused(value, error):
    with pytest.raises(error, match="cuda_graphs: expected"):
        patch_model(torch.nn.Linear(2, 2), cuda_graphs=value)


@torch.no_grad()
def test_no_call_keeps_its_output_until_a_garbage_collection(device):
    ours = pair(device, "llama", "ForCausalLM")[0]
    with without_garbage_collection():
        for _ in range(WARM_UP + 2):
            storage = weakref.ref(ours(**text(device)).logits.untyped_storage())
            assert storage() is None
    assert counts(ours).replayed


@pytest.mark.parametrize("first", ["packed", "plain"])
@pytest.mark.parametrize("model_type", ["llama4_text", "doge"])
def test_a_graph_of_packed_texts_gives_stocks_result_for_other_positions(device, model_type, first):
    """Llama 4 counts its chunks by position only in packed rows. On 5.17, Doge is causal only in those."""
    stock = tiny(model_type, device)
    ours, plain = patch_model(copy.deepcopy(stock)), torch.arange(10, device=device).repeat(2, 1)
    positions = {"plain": plain, "packed": plain % 4, "packed otherwise": plain % 7, "late": plain + 5}

    def inputs(kind):
        tokens = text(device, length=10)["input_ids"]
        return lambda: {"input_ids": tokens, "position_ids": positions[kind], "use_cache": False}

    compare(ours, stock, inputs(first))
    replayed = {kind: compare(ours, stock, inputs(kind), calls=1) for kind in positions}
    assert first != "packed" or replayed["packed otherwise"]
