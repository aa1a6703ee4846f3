"""From its first call on, a layer runs as a program at any size, and still follows all that can change."""

import copy
import gc
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from calls import forced
from fastpatch import SparseAttentionConfig, patch_model, patch_report, unpatch_model
from fastpatch.ops.attention import packed_mask
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.ops.core.launch_list import LaunchList
from fastpatch.ops.core.library import has_wgmma
from fastpatch.ops.linear.linear import linear
from fastpatch.passes.tree import flatten
from fastpatch.patching.programs.entry import histories
from fastpatch.programs.patterns.linear import products
from pass_cases import assert_same_output, text
from pass_cases import pair as any_pair
from support import assert_as_accurate
from tape import as_torchs

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pair(device, model_type="llama", head="", dtype=torch.float32, **overrides):
    return any_pair(device, model_type, head, dtype, {"cuda_graphs": False}, **overrides)


def served(ours, stock, calls=1, **options):
    """Compares some calls, and gives the number of layers that a program ran in the last."""
    for _ in range(calls):
        inputs, before = text(stock.device, **options), patch_report(ours).programs.served
        assert_same_output(ours(**inputs), stock(**inputs))
    return patch_report(ours).programs.served - before


def warm(device, *args, **kwargs):
    ours, stock = pair(device, *args, **kwargs)
    assert served(ours, stock, 2) == 2
    return ours, stock


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("bert", {}), ("modernbert", {"local_attention": 16}), ("distilbert", {}), ("llama", {}), ("qwen3", {}),
     ("gpt2", {}), ("gemma3_text", {}), ("mistral", {}), ("phi3", {"original_max_position_embeddings": 40})],
)  # fmt: skip
def test_random_shapes_get_stocks_outputs_from_a_few_traces(device, model_type, overrides):
    ours, stock = pair(device, model_type, **overrides)
    if model_type == "phi3":
        stock.config.rope_parameters |= LONG_ROPE | {"original_max_position_embeddings": 40}
        stock = type(stock)(stock.config).to(device).eval()
        ours = patch_model(copy.deepcopy(stock), cuda_graphs=False)
    shapes, calls = random.Random(0), 30
    for _ in range(calls):
        served(ours, stock, rows=shapes.randint(1, 4), length=shapes.randint(2, 70), padded=shapes.random() < 0.5)
    programs = patch_report(ours).programs
    assert programs.calls == 2 * calls and programs.served >= calls and not programs.refused


@pytest.mark.parametrize("model_type", ["bert", "llama", "qwen3"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_in_bf16_every_call_has_the_same_bits_and_is_as_accurate_as_stock(device, model_type, padded, mode):
    (ours, stock), inputs = pair(device, model_type, dtype=torch.bfloat16), text(device, 3, 40, padded)
    with mode():
        first, *later = (ours(**inputs)[0] for _ in range(3))
    assert all(torch.equal(x, first) for x in later) and patch_report(ours).programs.served == 6
    real, exact = inputs["attention_mask"].bool(), copy.deepcopy(stock).float()(**inputs)[0]
    assert_as_accurate(first[real], stock(**inputs)[0][real], exact[real], torch.bfloat16)


@pytest.fixture
def with_a_linear_kernel(device):
    if device == "cuda" and not has_wgmma(0):
        pytest.skip("only Hopper has the linear kernel")


def listing_of(layer):
    (programs,) = histories[layer].states[0].kind.programs.values()
    return str(programs[0])


@pytest.mark.usefixtures("with_a_linear_kernel")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_launch_that_is_wrong_is_caught_before_a_caller_sees_it(device, dtype, monkeypatch):
    def wrong(*args):
        return [1.1 * x for x in linear(*args)]

    wrong.choose, wrong._schema, wrong.is_listed = lambda *_: wrong, linear._schema, False
    monkeypatch.setattr(products, "linear", wrong)
    (ours, stock), inputs = pair(device, "bert", dtype=dtype), text(device, 3, 40, padded=False)
    exact = copy.deepcopy(stock).double()(**inputs)[0]
    for _ in range(2):
        assert_as_accurate(ours(**inputs)[0], stock(**inputs)[0], exact)
    programs = patch_report(ours).programs
    assert not programs.served and "differs from its operators" in str(programs.refused)


@pytest.mark.usefixtures("with_a_linear_kernel")
@pytest.mark.parametrize(
    ("options", "products", "adds"),
    [({}, 4, 0), ({"kinds": ["residual", "mlp"]}, 4, 0), ({"kinds": ["residual"]}, 0, 2),
     ({"exclude": "*.intermediate"}, 3, 0)],
)  # fmt: skip
def test_the_options_govern_the_patterns(device, options, products, adds):
    others = warm(device, "bert")  # Their programs must not be taken over.
    ours, stock = pair(device, "bert")
    assert served(patch_model(ours, cuda_graphs=False, **options), stock, 2) == served(*others) == 2
    listing = listing_of(ours.encoder.layer[0])
    assert (listing.count("fused_linear"), listing.count(".add(")) == (products, adds)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_later_layers_launch_from_the_first_ones_lists_and_a_graph_gives_the_same_bits(model_type, dtype, monkeypatch):
    if not has_wgmma(0):
        pytest.skip("only Hopper has the linear kernel")
    ours, _ = any_pair("cuda", model_type, "", dtype)
    results, run = [], LaunchList.run
    monkeypatch.setattr(LaunchList, "run", as_torchs(lambda *args: results.append(run(*args)) or results[-1]))
    ours(**text("cuda", 3, 20))
    results.clear()
    first = ours(**(inputs := text("cuda", 3, 40)))[0]
    assert len(results) == 1 and all(results)
    monkeypatch.undo()
    assert all(torch.equal(ours(**inputs)[0], first) for _ in range(30))
    assert patch_report(ours).replays["forward"].replayed


def test_a_length_never_seen_needs_no_new_trace(device):
    ours, stock = warm(device)
    kind = histories[ours.layers[0]].states[0].kind
    assert histories[ours.layers[1]].states[0].kind is kind
    assert [served(ours, stock, rows=rows, length=length) for rows, length in ((3, 17), (2, 55))] == [2, 2]
    assert sum(map(len, kind.programs.values())) == 1


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_decode_loop_of_the_users_fills_its_cache_as_stock_does(device, model_type):
    ours, stock = pair(device, model_type, "ForCausalLM")
    caches = [transformers.DynamicCache(config=stock.config) for _ in range(2)]
    for length in (5, 1, 1, 1, 4, 1, 1, 3, 1, 1, 1):
        tokens = text(device, length=length)["input_ids"]
        keyword = "cache" if hasattr(stock(tokens), "cache") else "past_key_values"
        results = [model(tokens, **{keyword: cache}) for model, cache in zip((ours, stock), caches, strict=True)]
        assert_same_output(*results)
    assert patch_report(ours).programs.served >= 10


def used_cache(model, use):
    use(cache := model(text(model.device, length=6)["input_ids"]).past_key_values)
    return cache


@pytest.mark.parametrize(
    ("make", "appends"),
    [
        (lambda model: transformers.DynamicCache(), True),
        (lambda model: transformers.DynamicCache(config=model.config), True),
        (lambda model: used_cache(model, lambda cache: cache.crop(-2)), True),
        (lambda model: used_cache(model, lambda cache: cache.crop(-6)), False),
    ],
)
def test_a_program_appends_to_a_cache_itself_and_leaves_it_as_stock_does(device, make, appends):
    ours, stock = warm(device, "llama", "ForCausalLM")
    caches = [make(stock)]
    caches.append(copy.deepcopy(caches[0]))
    for turn, length in enumerate((7, 3, 1)):
        tokens, before = text(device, length=length)["input_ids"], patch_report(ours).programs.served
        assert_same_output(ours(tokens, past_key_values=caches[0]), stock(tokens, past_key_values=caches[1]))
        assert patch_report(ours).programs.served == before + 2
        for layer, expected in zip(caches[0].layers, caches[1].layers, strict=True):
            assert vars(layer) | {"keys": 0, "values": 0} == vars(expected) | {"keys": 0, "values": 0}
            assert layer.keys.is_contiguous() and layer.values.is_contiguous()
        if turn == 0:
            programs = histories[ours.model.layers[0]].states[0].kind.programs.values()
            listings = str([str(x) for same_form in programs for x in same_form])
            assert "append_keys" in listings and ("cache.update" not in listings) == appends


def test_a_replaced_first_update_of_a_cache_runs(device, monkeypatch):
    (ours, stock), seen, real = warm(device), [], transformers.DynamicLayer.lazy_initialization
    monkeypatch.setattr(transformers.DynamicLayer, "lazy_initialization", lambda *args: seen.append(real(*args)))
    served(ours, stock, 2)
    assert len(seen) == 2 * 2 * 2


def test_in_bf16_the_turns_of_a_chat_on_a_kept_cache_are_as_accurate_as_stock(device):
    ours, stock = any_pair(device, "llama", "ForCausalLM", torch.bfloat16)
    tokens, logits = text(device, length=200)["input_ids"], []
    for model in ours, stock, copy.deepcopy(stock).float():
        cache = transformers.DynamicCache(config=stock.config)
        turns = [{"input_ids": tokens[:, :end], "past_key_values": cache} for end in (9, 50, 61, 140, 190)]
        logits.append([forced(model, tokens[:, : x["input_ids"].shape[1] + 8], **x) for x in turns])
    for turn in zip(*logits, strict=True):
        assert_as_accurate(*turn, torch.bfloat16)
    assert patch_report(ours).programs.served and patch_report(ours).replays["generate"].replayed == 5


def set_global(model, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", as_torchs(lambda x: x))


def set_method(model, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", as_torchs(lambda self, x: x))


def with_a_new_weight(model, _):
    linear = model.layers[1].mlp.up_proj
    linear.weight = torch.nn.Parameter(linear.weight.flip(0))


def with_other_data(model, _):
    weight = model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.flip(0)


CHANGES = {
    "a setting": lambda model, _: setattr(model.layers[1].self_attn, "scaling", 0.5),
    "a weight in place": lambda model, _: model.layers[1].mlp.up_proj.weight.neg_(),
    "a new weight": with_a_new_weight,
    "other data": with_other_data,
    "a child": lambda model, _: setattr(model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a class": lambda model, _: setattr(model.layers[1].mlp.act_fn, "__class__", torch.nn.Tanh),
    "the dtype": lambda model, _: model.double(),
    "the config": lambda model, _: model.set_attn_implementation("eager"),
    "a global": set_global,
    "a method": set_method,
    "a hook inside": lambda model, _: model.layers[1].mlp.register_forward_hook(lambda *call: -call[2]),
    "a pre-hook inside": lambda model, _: model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, x: -x[0]),
}


@pytest.mark.filterwarnings("ignore:fastpatch.*float64")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_by_the_next_call(device, name, monkeypatch):
    ours, stock = warm(device)
    for model in ours, stock:
        CHANGES[name](model, monkeypatch)
    assert served(ours, stock, 3) == (1 if "hook" in name else 2)


def test_adapters_by_turns_find_their_programs(device):
    stock = pair(device)[1]
    stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    ours = patch_model(copy.deepcopy(stock), cuda_graphs=False)
    counts = []
    for _ in range(4):
        counts.append(served(ours, stock))
        with ours.disable_adapter(), stock.disable_adapter():
            counts.append(served(ours, stock))
    assert counts[4:] == [2] * 4


def test_hooks_between_layers_and_hidden_states_keep_the_programs(device):
    ours, stock = warm(device)
    seen = []
    for model in ours, stock:
        model.layers[0].register_forward_hook(lambda module, _, out: (seen.append(module), out * 2)[1])
    assert served(ours, stock) == 2 and seen == [ours.layers[0], stock.layers[0]]
    for _ in range(2):
        inputs, before = text(device) | {"output_hidden_states": True}, patch_report(ours).programs.served
        assert_same_output(ours(**inputs), stock(**inputs))
    assert patch_report(ours).programs.served == before + 2


def test_attentions_that_are_asked_for_later_are_all_there(device):
    ours, stock = warm(device, attn_implementation="eager")
    for asks in (True, False, False, True):
        inputs = text(device) | {"output_attentions": asks}
        assert_same_output(ours(**inputs), stock(**inputs))
    assert served(ours, stock) == 2


def test_a_model_that_is_split_between_the_gpu_and_the_cpu(device):
    """Without a GPU, accelerate's hooks are still there."""
    ours, stock = pair("cpu", num_hidden_layers=4)
    places = dict.fromkeys(("embed_tokens", "rotary_emb", "layers.0", "layers.1"), 0 if device == "cuda" else "cpu")
    places |= dict.fromkeys(("layers.2", "layers.3", "norm"), "cpu")
    for model in ours, stock:
        accelerate.dispatch_model(model, places, main_device="cpu", force_hooks=True)
    served(ours, stock, 3)
    assert histories[ours.layers[0]].served and histories[ours.layers[1]].served, patch_report(ours)


def test_a_trace_holds_no_memory_afterwards(device):
    ours, _ = pair(device)
    with without_garbage_collection():
        for _ in range(2):
            output = ours(**text(device))
            held = [weakref.ref(x.untyped_storage()) for x in flatten(output).leaves if isinstance(x, torch.Tensor)]
            del output
            assert held and not any(storage() is not None for storage in held)
    assert patch_report(ours).programs.served


def test_a_guard_that_fails_keeps_no_cache(device):
    """A step's program is tried on each prompt, and a prompt's on each step."""
    ours, _ = pair(device, "llama", "ForCausalLM")
    with without_garbage_collection():
        for length in range(10, 14):
            inputs = text(device, length=length, padded=False)
            output = ours.generate(**inputs, max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True)
            held = [weakref.ref(x.untyped_storage()) for x in flatten(output).leaves if isinstance(x, torch.Tensor)]
            del output
            assert len(held) == 5 and not any(storage() is not None for storage in held)
    assert sum(map(len, histories[ours.model.layers[0]].states[0].kind.programs.values())) > 1


def test_code_of_the_users_runs_once_in_each_call(device, monkeypatch):
    calls, real = [], modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: (calls.append(1), real(self, x))[1])
    ours, stock = pair(device)
    calls.clear()
    assert served(ours, stock, 5) == 0 and len(calls) == 2 * 2 * 5
    assert "not in 2, as the layer runs code of your own" in str(patch_report(ours))


def test_library_code_that_keeps_state_runs_as_written(device, monkeypatch):
    def counting(self, x):
        self.count = getattr(self, "count", 0) + 1
        return x / self.count

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", as_torchs(counting))
    ours, stock = pair(device)
    vars(ours.layers[0].mlp)["count"] = vars(stock.layers[0].mlp)["count"] = 3
    assert served(ours, stock, 14) == 0


def test_library_code_that_fills_a_list_is_not_run_again_for_a_trace(device, monkeypatch):
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", as_torchs(lambda self, x: self.seen.append(x.shape[1]) or x)
    )
    ours, stock = pair(device)
    for layer in (*ours.layers, *stock.layers):
        layer.mlp.seen = []
    assert served(ours, stock, 5) == 0
    assert [layer.mlp.seen for layer in ours.layers] == [[12] * 5] * 2


def test_a_layer_that_computes_with_the_length_leaves_the_programs_to_its_parts(device, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", as_torchs(lambda self, x: x / x.shape[1] ** 0.5))
    ours, stock = pair(device)
    assert not any(served(ours, stock, length=length) for length in range(5, 25))
    assert [histories[layer.self_attn].served for layer in ours.layers] == [20, 20]
    assert "computes with a length" in str(patch_report(ours))


def test_a_number_that_changes_with_each_call_stops_being_traced(device):
    ours, stock = pair(device)
    for number in range(20):
        inputs = text(device) | {"num_items_in_batch": number}
        assert_same_output(ours(**inputs), stock(**inputs))
    assert patch_report(ours).programs.served == 2 * 16 and "too many" in str(patch_report(ours))


def test_sparse_attention_runs_as_written_and_so_reports_its_density(device):
    config = SparseAttentionConfig(threshold=0, min_length=0)
    ours, stock = any_pair(device, "llama", "ForCausalLM", patch={"sparse_attention": config, "cuda_graphs": False})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # fp32 has no kernel
        assert served(ours, stock, 2, padded=False) == 0
    assert patch_report(ours).programs.refused == {"has sparse attention": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_a_cuda_graph_of_the_users_may_hold_a_program_or_the_call_that_would_be_traced(earlier_calls):
    (ours, stock), tokens = pair("cuda", "bert"), text("cuda")["input_ids"]
    for _ in range(earlier_calls):
        ours(tokens)
    hidden = ours.embeddings(tokens)
    expected = stock.encoder(hidden)[0]
    ours.encoder.layer[0].output.LayerNorm(hidden)  # which loads the library
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = ours.encoder(hidden)[0]
    graph.replay()
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)


def test_bad_input_gets_stocks_error_and_the_next_call_its_program(device):
    ours, stock = warm(device, "bert")
    layer, mask = ours.encoder.layer[0], torch.ones(2, 1, 12, 12, dtype=torch.bool, device=device)
    for model in ours, stock:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model.encoder.layer[0](torch.randn(2, 12, 100, device=device), mask, None, encoder_attention_mask=None)
    assert served(ours, stock) == 2 and histories[layer].reason is None


def test_threads_share_the_programs(device):
    ours, stock = pair(device)

    @torch.no_grad()
    def work(length):
        for inputs in [text(device, length=length + more) for more in range(6)]:
            assert_same_output(ours(**inputs), stock(**inputs))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(10, 50, 10)))
    assert served(ours, stock) == 2


def test_a_replaced_weight_and_a_deleted_model_are_freed_at_once(device):
    ours, _ = warm(device)
    gc.collect()
    with without_garbage_collection():
        weight = weakref.ref(ours.layers[0].mlp.up_proj.weight)
        ours.layers[0].mlp.up_proj.weight = torch.nn.Parameter(weight().clone())
        assert weight() is None
        weight = weakref.ref(ours.layers[0].mlp.down_proj.weight)
        ours.layers[0].mlp.down_proj = torch.nn.Identity()
        assert weight() is None
        others = [weakref.ref(x) for x in ours.parameters()]
        del ours
        assert not any(x() is not None for x in others)


@pytest.mark.parametrize("options", [{"kinds": ["rms_norm"]}, {"exclude": "layers.*"}])
def test_the_options_and_unpatching_turn_programs_off(device, options):
    ours, stock = warm(device)
    assert served(patch_model(ours, cuda_graphs=False, **options), stock, 2) == 0
    assert served(unpatch_model(patch_model(ours)), stock, 2) == 0


SETTINGS = {"scale": 2.0, "calls": 0}


class ScaledMlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) * SETTINGS["scale"]


class CountingMlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        SETTINGS["calls"] += 1
        return super().forward(x)


def with_mlps(device, cls):
    stock = pair(device)[1]
    for layer in stock.layers:
        layer.mlp.__class__ = cls
    return patch_model(copy.deepcopy(stock), cuda_graphs=False), stock


def test_a_module_of_the_users_that_only_computes_gets_a_program_which_follows_what_it_reads(device, monkeypatch):
    ours, stock = with_mlps(device, ScaledMlp)
    assert served(ours, stock, 2) == 2
    monkeypatch.setitem(SETTINGS, "scale", 3.0)
    assert served(ours, stock, 2) == 2


def test_a_module_of_the_users_with_an_effect_runs_once_in_each_call(device, monkeypatch):
    ours, stock = with_mlps(device, CountingMlp)
    monkeypatch.setitem(SETTINGS, "calls", 0)
    assert served(ours, stock, 3) == 0 and SETTINGS["calls"] == 2 * 2 * 3


def hide_keys(_, args):
    args[1][..., 1:4] = False


@pytest.mark.parametrize("changes_in_place", [False, True])
def test_the_layers_of_a_forward_share_one_packing_of_their_mask_while_it_is_unchanged(
    device, changes_in_place, monkeypatch
):
    (ours, stock), packings, real = any_pair(device, "bert", num_hidden_layers=3), [], packed_mask.pack_mask
    for model in (ours, stock) if changes_in_place else ():
        model.encoder.layer[1].register_forward_pre_hook(hide_keys)
    served(ours, stock)
    monkeypatch.setattr(packed_mask, "pack_mask", lambda mask: packings.append(1) or real(mask))
    assert served(ours, stock, 2) == 3 and len(packings) == 2 * (1 + changes_in_place)
