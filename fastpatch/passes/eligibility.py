"""What rules out replaying a pass, about the moment of the call or about the model."""

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from fastpatch.compat import modeling, portable
from fastpatch.generation import eligibility
from fastpatch.graphs.failures import NotReplayable
from fastpatch.ops.core.dispatch import is_transformed
from fastpatch.sparse.rule import plans_of


def is_observed() -> bool:
    """Whether something is watching each operator, layer or saved tensor, or is recording or recomputing the model."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        or is_transformed()
        or modeling.may_be_collecting()
        or torch.is_anomaly_enabled()
        or torch._C._current_graph_task_id() != -1
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def check_model(model: nn.Module, device: torch.device) -> None:
    eligibility.check_model(model, device)
    if plans_of(model):
        raise NotReplayable("it has sparse attention")
    for module in model.modules():
        if portable.is_flash(portable.implementation_of(module)):
            raise NotReplayable("transformers' flash attention unpads its input on the host")
        if vars(module).get("_is_fsdp_managed_module"):
            raise NotReplayable("it is sharded by FSDP")
