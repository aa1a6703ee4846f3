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

from calls import assert_same
from fastpatch import patch_model, unpatch_model
from fastpatch.graphs import pool, recording
from fastpatch.passes import entry, payoff
from fastpatch.passes.graphs import Workspace
from pass_cases import WARM_UP, assert_same_output, compare, counts, pair, text
from support import assert_as_accurate, tiny, word_tokenizer


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], recording.record
    monkeypatch.setattr(recording, "record", lambda *arguments: (made.append(1), record(*arguments))[1])
    return made


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("bert", ""),
        ("roberta", "ForSequenceClassification"),
        ("modernbert", "ForMaskedLM"),
        ("mpnet", ""),
        ("llama", "ForCausalLM"),
        ("gemma2", "ForCausalLM"),
        ("qwen3", "ForSequenceClassification"),
        ("lfm2", "ForCausalLM"),
        ("t5", "ForTextEncoding"),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_text_models(device, model_type, head, padded):
    ours, stock = pair(device, model_type, head, pad_token_id=0)
    assert compare(ours, stock, lambda: text(device, padded=padded), calls=2 * WARM_UP + 1), counts(ours)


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
def test_half_types_at_many_lengths(device, mode, padded):
    ours, stock = pair(device, "qwen3", dtype=torch.bfloat16 if mode == "bf16" else torch.float32)
    for length in (20, 9, 31, 17, 32):
        inputs = text(device, length=length, padded=padded)
        exact = copy.deepcopy(stock).float()(**inputs)[0]
        with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
            assert_as_accurate(ours(**inputs)[0], stock(**inputs)[0], exact, torch.bfloat16)
    assert counts(ours).replayed == 1


def test_a_call_that_never_recurs_records_nothing(device, recordings):
    ours, stock = pair(device)
    rows = iter(range(1, 9))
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
def test_many_lengths_share_one_graph(device, model_type, head, recordings):
    ours, stock = pair(device, model_type, head)
    lengths = iter([7, 30, 19, 2, 32, 11, 31, 3])
    assert compare(ours, stock, lambda: text(device, length=next(lengths)), calls=8) == 4 and len(recordings) == 1


def test_a_t5_encoder_replays_with_any_padding_but_a_row_of_nothing_else(device, recordings):
    ours, stock = (model.encoder for model in pair(device, "t5", "ForSeq2SeqLM"))
    assert compare(ours, stock, lambda: text(device, padded=False)) == 2
    assert compare(ours, stock, lambda: text(device), calls=1) == 1 and len(recordings) == 1
    inputs = text(device)
    inputs["attention_mask"][1] = 0
    assert compare(ours, stock, lambda: inputs, calls=1) == 0


def test_inputs_that_a_shift_leaves_alone_wait_for_another_call_to_be_checked(device):
    ours, stock = pair(device)
    assert compare(ours, stock, lambda: text(device, length=1, padded=False)) == 1


def test_a_kernel_that_the_capture_missed_is_noticed(device):
    def escapes(self, input_ids, attention_mask):
        if not torch.cuda.is_current_stream_capturing():
            unseen[:] = [input_ids.clone()]
        return self.embeddings(unseen[0])

    unseen = type("Opaque", (list,), {"__eq__": lambda *_: True})()
    ours, stock = with_forward(device, escapes)
    assert compare(ours, stock, lambda: text(device)) == 0 and "differs from an eager one" in counts(ours).verdict


def pools_over_padding(self, input_ids, attention_mask):
    return self.embeddings(input_ids).mean(1)


def scales_short_texts(self, input_ids, attention_mask):
    return self.embeddings(input_ids) * (1 + (input_ids.shape[1] < 5) / 64)


def finds_the_highest_token(self, input_ids, attention_mask):
    return self.embeddings(input_ids) + (input_ids == input_ids.amax(1, keepdim=True)).sum(1)[:, None, None]


def with_forward(device, forward, dtype=torch.float32):
    stock = type("Custom", (transformers.BertModel,), {"forward": forward})(pair(device)[1].config)
    stock = stock.to(device, dtype).eval()
    return patch_model(copy.deepcopy(stock), kinds=[]), stock


@pytest.mark.parametrize("forward", [pools_over_padding, scales_short_texts, finds_the_highest_token])
def test_a_model_that_padding_changes_gets_a_graph_for_each_length(device, forward):
    ours, stock = with_forward(device, forward, torch.bfloat16)
    lengths = iter([20, 21, 22, 23, 3, *[9] * (WARM_UP + 1)])
    assert compare(ours, stock, lambda: text(device, length=next(lengths)), calls=8) == 1
    assert "padding changes its outputs" in counts(ours).unreplayed


def test_trying_a_shorter_text_leaves_the_model_as_it_was(device):
    def switches_for_good(self, input_ids, attention_mask):
        if input_ids.shape[1] < 5:
            self.scale = 2
        return self.embeddings(input_ids) * getattr(self, "scale", 1)

    ours, stock = with_forward(device, switches_for_good)
    lengths = iter([20, 21, 22, 23, *[9] * (WARM_UP + 1)])
    assert compare(ours, stock, lambda: text(device, length=next(lengths)), calls=7) == 1


def test_padding_stays_inside_a_table_of_positions(device):
    ours, stock = pair(device, "roberta", max_position_embeddings=32)
    lengths = iter([20, 21, 22, 30, 29])
    assert compare(ours, stock, lambda: text(device, length=next(lengths)), calls=5) == 0


def test_a_row_that_is_all_padding_is_not_padded_further(device):
    ours, stock = pair(device)
    ours.set_attn_implementation("eager"), stock.set_attn_implementation("eager")
    lengths = iter([7, 30, 19, 12, 5])
    assert compare(ours, stock, lambda: text(device, length=next(lengths)), calls=5) == 1
    inputs = text(device, length=9)
    inputs["attention_mask"][1] = 0
    assert compare(ours, stock, lambda: inputs, calls=1) == 0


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
        (draws_in_python, "draws random numbers in Python"),
        (returns_an_object, "returns a range"),
    ],
)
@torch.no_grad()
def test_what_a_graph_would_freeze_runs_eagerly(device, forward, reason):
    ours, stock = with_forward(device, forward)
    for _ in range(8):
        inputs = text(device)
        assert torch.equal(ours(**inputs)[0], stock(**inputs)[0])
    assert not counts(ours).replayed and reason in counts(ours).verdict


def tallies_in_a_buffer(self, input_ids, attention_mask):
    self.embeddings.position_ids[0, -1] += input_ids.numel()
    return self.embeddings(input_ids)


@pytest.mark.parametrize(("lengths", "replays"), [([12] * 5, 3), (range(8, 20), 0)])
def test_a_buffer_is_written_as_stock_writes_it_and_never_with_padding(device, lengths, replays):
    ours, stock = with_forward(device, tallies_in_a_buffer)
    assert sum(compare(ours, stock, lambda n=n: text(device, length=n), calls=1) for n in lengths) == replays
    assert torch.equal(ours.embeddings.position_ids, stock.embeddings.position_ids)


def test_longrope_replays_on_both_sides_of_its_switch(device):
    factors = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "original_max_position_embeddings": 22}
    stock = tiny(
        "llama", device, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}
    )
    ours, lengths = patch_model(copy.deepcopy(stock)), iter([12] * 3 + [30] * 3 + [12, 30] * 2)
    assert compare(ours, stock, lambda: text(device, length=next(lengths)), calls=10) > 0


@torch.no_grad()
def test_running_statistics_are_updated_once_a_call(device):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    stock = transformers.ResNetModel(config).to(device).train()
    ours = patch_model(copy.deepcopy(stock))
    assert compare(ours, stock, lambda: {"pixel_values": torch.randn(2, 3, 16, 16, device=device)}) == 0
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert compare(ours.eval(), stock.eval(), lambda: {"pixel_values": torch.randn(2, 3, 16, 16, device=device)}) == 2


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
    assert (compare(ours, stock, lambda: text(device), calls=8) == 0) == bool(ours.pooler._forward_hooks)


def test_the_models_inside_replay_if_the_whole_cannot(device):
    ours, stock = pair(device, head="ForMaskedLM")
    seen = []
    ours.cls.register_forward_hook(lambda *_: seen.append(1))
    assert compare(ours, stock, lambda: text(device), calls=5) == 2 and len(seen) == 5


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
    assert compare(ours, stock, lambda: {"x": torch.rand(3, 4, device=device), "output_hidden_states": True}, 8) == 0
    assert compare(ours, stock, lambda: {"x": torch.rand(3, 4, device=device)})


def test_dropout_and_gradients_outside_training_run_eagerly(device):
    ours, _ = pair(device)
    with torch.no_grad():
        outputs = [ours.train()(input_ids=torch.ones(1, 4, dtype=torch.long, device=device))[0] for _ in range(5)]
    assert not torch.equal(*outputs[-2:]) and "draws random numbers" in counts(ours).verdict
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


@pytest.mark.parametrize(("name", "value"), [("LEAST_HOST_SHARE", 2), ("MOST_REPLAY_SHARE", 0)])
def test_a_graph_that_saves_no_time_is_not_kept(device, monkeypatch, name, value, recordings):
    monkeypatch.setattr(payoff, name, value)
    ours, stock = pair(device, head="ForMaskedLM")
    assert compare(ours, stock, lambda: text(device), calls=8) == 0 and len(recordings) == (value == 0)
    assert "the GPU is its limit" in counts(ours).verdict


def test_a_pass_that_met_a_busy_gpu_is_timed_again(device, monkeypatch):
    ours, stock = pair(device, head="ForMaskedLM")
    with monkeypatch.context() as patch:
        patch.setattr(payoff, "LEAST_HOST_SHARE", 2)
        assert compare(ours, stock, lambda: text(device), calls=2) == 0
    assert compare(ours, stock, lambda: text(device), calls=7) == 2


def test_a_graph_past_the_budget_is_not_kept(device, monkeypatch):
    monkeypatch.setattr(pool, "budget", lambda *_: 100)
    ours, stock = pair(device)
    assert compare(ours, stock, lambda: text(device)) == 0 and "would not fit" in counts(ours).verdict


@pytest.fixture
def room_for_one_graph(monkeypatch):
    monkeypatch.setattr(pool, "budget", lambda *_: 3 * 2**30)
    monkeypatch.setattr(Workspace, "nbytes", 2 * 2**30)


def test_two_models_in_turn_do_not_push_each_others_graphs_out(device, room_for_one_graph, recordings):
    pairs = [pair(device, num_hidden_layers=1) for _ in range(2)]
    for _ in range(20):
        for ours, stock in pairs:
            compare(ours, stock, lambda: text(device), calls=1)
    assert [counts(ours).replayed for ours, _ in pairs] == [20 - WARM_UP, 0] and len(recordings) == 2


def test_a_graph_that_is_no_longer_used_makes_way(device, room_for_one_graph):
    pairs = [pair(device, num_hidden_layers=1) for _ in range(2)]
    assert [compare(ours, stock, lambda: text(device), calls=8) for ours, stock in pairs * 2] == [6, 6, 2, 2]


def test_shapes_that_come_only_twice_soon_stop_being_recorded(device, recordings):
    ours, stock = pair(device, num_hidden_layers=1)
    rows = iter([count for count in range(1, 13) for _ in range(2)])
    assert compare(ours, stock, lambda: text(device, rows=next(rows), length=2), calls=24) == 0 and len(recordings) == 8


@torch.no_grad()
def test_idle_graphs_make_way_for_a_call_that_runs_out_of_memory(device, monkeypatch):
    ours, stock = pair(device)
    assert compare(ours, stock, lambda: text(device)) == 2
    method = entry.installed_on(ours)
    (graphs,), forward = method._graphs.values(), method.__wrapped__

    def needs_the_room(**inputs):
        if len(graphs.shelf):
            raise torch.OutOfMemoryError
        return forward(**inputs)

    monkeypatch.setattr(method, "__wrapped__", needs_the_room)
    assert compare(ours, stock, lambda: text(device, rows=5), calls=1) == 0 and not len(graphs.shelf)


def test_threads(device):
    ours, stock = pair(device)

    @torch.no_grad()
    def work(_):
        for _ in range(12):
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
    for _ in range(WARM_UP + 1):
        assert_same(ours, stock, new=5)
    assert counts(ours).replayed == 1 + stock.config.is_encoder_decoder


@pytest.mark.parametrize("padded", [False, True])
def test_prompts_of_many_lengths_share_a_graph(device, padded):
    ours, stock = pair(device, "llama", "ForCausalLM", pad_token_id=0)
    for cut in range(5):
        assert_same(ours, stock, new=5, cut=cut if padded else 5 + cut)
    assert counts(ours).replayed == 1


def test_packed_texts_get_no_mask(device):
    ours, stock = pair(device, "llama", "ForCausalLM")

    def prompt(length, period):
        tokens, positions = text(device, length=length)["input_ids"], torch.arange(length, device=device) % period
        return lambda: {
            "input_ids": tokens,
            "position_ids": positions[None],
            "past_key_values": transformers.DynamicCache(),
        }

    with torch.no_grad():
        for make in *(prompt(length, 99) for length in (7, 30, 19, 12, 5)), prompt(9, 4):
            assert_same_output(ours(**make()), stock(**make()))
    assert counts(ours).replayed == 1


def test_a_pipeline_and_sentence_transformers(device, tmp_path):
    import sentence_transformers

    pair("cpu")[1].save_pretrained(tmp_path), word_tokenizer().save_pretrained(tmp_path)
    texts = [" ".join(f"w{10 + index}" for index in range(length)) for length in (5, 9, 4, 17, 8, 6)]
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
