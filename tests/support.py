"""What tests share: the accuracy rule, awkward layouts, and a view of the kernels that ran."""

import contextlib
import copy
import os
import re
from pathlib import Path

import tokenizers
import torch
import transformers

import tiny_models
from fastpatch.ops.attention.flash import attention_op
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.norm.variants import output_dtype

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
HALVES = FLOATS[1:]
LAYOUTS = ["contiguous", "offset", "padded rows", "every other", "transposed"]


def error(value, exact):
    return ((value.double() - exact.double()).norm() / exact.double().norm().clamp(min=1e-300)).item()


def allowed_error(stock_error, precision):
    """The accuracy rule: at most 1.25 times stock's relative L2 error, plus two eps."""
    return 1.25 * stock_error + 2 * torch.finfo(precision).eps


def assert_as_accurate(ours, stock, exact, precision=None):
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    ours_error, bound = error(ours, exact), allowed_error(error(stock, exact), precision or ours.dtype)
    assert ours_error <= bound


def assert_rounded(ours, exact, precision=None, roundings=2):
    """Within a few roundings of an fp64 result, overall and in the worst element."""
    assert ours.shape == exact.shape
    eps = torch.finfo(precision or ours.dtype).eps
    assert error(ours, exact) <= roundings * eps
    assert (ours.double() - exact).abs().max() <= 4 * roundings * eps * exact.abs().max()


def coarsest(*dtypes):
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def laid_out(x, layout):
    """The same values, elsewhere in memory."""
    *leading, width = x.shape
    if layout == "offset":
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    if layout == "padded rows":
        return x.new_empty(*leading, width + 16)[..., :width].copy_(x)
    if layout == "every other":
        return x.new_empty(*leading, 2 * width)[..., ::2].copy_(x)
    if layout == "transposed" and x.dim() > 1:
        return x.transpose(0, -2 if x.dim() > 2 else -1).contiguous().transpose(0, -2 if x.dim() > 2 else -1)
    return x


def with_gradients(function, tensors, incoming):
    """[output, a gradient for each tensor that is not None]"""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, [t for t in leaves if t is not None], incoming.to(out.dtype))]


def doubled(tensors):
    return [None if tensor is None else tensor.double() for tensor in tensors]


@contextlib.contextmanager
def launched_kernels():
    """Fills a list with the names of our kernels, as the profiler saw them launch."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield names
        torch.cuda.synchronize()
    found = (re.search(r"fastpatch::.*?(\w+)_kernel", event.name) for event in profile.events())
    names += [match[1] for match in found if match]


@contextlib.contextmanager
def torch_operators():
    """Fills a set with the names of torch's operators that ran, in any thread of autograd's too."""
    names = set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names.update(event.name for event in profile.events())


_built = {}


def tiny(model_type, device="cpu", dtype=torch.float32, **overrides):
    key = model_type, repr(overrides)
    if key not in _built:
        task = "seq2seq" if ("seq2seq", model_type) in tiny_models.architectures() else "causal"
        _built[key] = tiny_models.build(task, model_type, **overrides)
    return copy.deepcopy(_built[key]).to(device, dtype)


@torch.no_grad()
def logits(model, padded=False, **kwargs):
    return model(**tiny_models.inputs(model, padded), **kwargs).logits


def pretrained(name):
    """A hub name, or its folder under FASTPATCH_MODELS on a machine without a network."""
    folder = os.environ.get("FASTPATCH_MODELS")
    return str(Path(folder, name.split("/")[-1])) if folder else name


def word_tokenizer():
    vocabulary = {"<pad>": 0} | {f"w{index}": index for index in range(1, tiny_models.VOCAB)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=64)


def attention_with_log_sum_exp(q, k, v, scale, causal, key_mask=None, bias=None):
    """Also returns the log-sum-exp of each query's scores, which the backward pass reads."""
    return attention_op(q, k, v, key_mask, bias, None, scale, causal, 0, True)


def norm_with_add(fusion, x, other, weight, recipe, bias=None):
    """A call of the norm's op with a residual add before or after it, as a pattern would make it."""
    op = {norm_kernel.ADD_BEFORE: norm_kernel.add_then_norm, norm_kernel.ADD_AFTER: norm_kernel.norm_then_add}
    dtype = x.dtype if fusion == norm_kernel.ADD_AFTER else output_dtype(x.dtype, weight, recipe.rounding)
    return op.get(fusion, norm_kernel.norm)(x, other, weight, bias, dtype, *recipe, fusion, 0)
