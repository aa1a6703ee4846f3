"""What each rank of test_distributed.py runs. Prints a line for each case that holds."""

import copy
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from fastpatch import patch_model, patch_report, unpatch_model
from fastpatch.compat import modeling
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.ops.norm import norm_kernel
from fastpatch.patching.rules import norm
from steps import assert_same_step, batch, whole
from support import tiny


def ddp(model, _):
    return DistributedDataParallel(model)


def fsdp(model, _):
    for layer in filter(modeling.is_layer, list(model.modules())):
        fully_shard(layer)
    return fully_shard(model)


def fsdp_with_the_head_apart(model, _):
    fully_shard(model.lm_head)
    return fsdp(model, _)


def tensor_parallel(model, folder):
    return (
        transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto", use_kernels=False)
        .to(model.device)
        .train()
    )


CASES = [
    *itertools.product([ddp, fsdp], ["t5", "qwen3"], ["before", "after"]),
    (fsdp_with_the_head_apart, "llama", "before"),
    *itertools.product([tensor_parallel], ["llama", "qwen3", "phi3"], ["after"]),  # loading is what shards
]


def check(wrap, model_type, order, device, folder):
    model = tiny(model_type, device, **{"dropout_rate": 0.0} if model_type == "t5" else {}).train()
    stock = wrap(copy.deepcopy(model), folder / model_type)
    ours = wrap(patch_model(model, fused_loss=True) if order == "before" else model, folder / model_type)
    if order == "after":
        patch_model(ours, fused_loss=True)
    # Each rank has its own data, unless they share one pass.
    ids = batch(model)["input_ids"] + (0 if wrap is tensor_parallel else dist.get_rank())

    with mock.patch.object(norm, "normalize", wraps=norm.normalize) as normalize:
        output = assert_same_step(ours, stock, input_ids=ids)
    assert normalize.called
    assert all(type(x) in PLAIN_TENSORS for call in normalize.call_args_list for x in call.args[:2]), "no kernel"
    is_fused = wrap in (ddp, fsdp) or (wrap is tensor_parallel and dist.get_world_size() == 1)  # which shards nothing
    assert (output.logits is None) == is_fused
    assert any(entry.kind == "loss" and entry.reason for entry in patch_report(ours).skipped) != is_fused

    with torch.no_grad():
        logits, expected = (x.eval()(**batch(model)).logits[0] for x in (ours, stock))
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        if wrap is tensor_parallel:
            assert torch.equal(*(x.generate(ids, max_new_tokens=4, do_sample=False) for x in (ours, stock)))
        assert torch.equal(unpatch_model(ours)(**batch(model)).logits[0], expected)


def check_norms_on_dtensors(device):
    """Sequence parallelism shards a norm's tokens, here unevenly. A sharded width is left to DTensor."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for model_type, placement in itertools.product(["llama", "gpt2"], [Replicate(), Shard(1), Shard(2)]):
        torch.manual_seed(0)
        stock = [x for x in tiny(model_type, device).modules() if "Norm" in type(x).__name__][-1]
        ours, (x, incoming) = patch_model(copy.deepcopy(stock)), torch.randn(2, 3, 7, 128, device=device)
        distribute_module(ours, mesh)
        with mock.patch.object(norm_kernel, "norm", wraps=norm_kernel.norm) as op:
            out = ours(sharded := distribute_tensor(x, mesh, [placement]).requires_grad_()).full_tensor()
        assert (type(op.call_args.args[0]) is torch.Tensor) == (placement != Shard(2))
        grads = torch.autograd.grad(out, [sharded, *ours.parameters()], incoming)
        expected = torch.autograd.grad(wanted := stock(x.requires_grad_()), [x, *stock.parameters()], incoming)
        torch.testing.assert_close([out, *map(whole, grads)], [wanted, *expected], atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    device, folder = sys.argv[1], Path(sys.argv[2])
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    check_norms_on_dtensors(device)
    for wrap, model_type, order in CASES:
        check(wrap, model_type, order, device, folder)
        print(f"holds: {wrap.__name__}, {model_type}, patched {order}\n", end="", flush=True)
    dist.destroy_process_group()
    # gloo's threads may still be freeing tensors, and abort if Python is shutting down by then.
    os._exit(0)
