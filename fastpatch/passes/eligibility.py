"""What about a model rules out replaying its passes, beside what rules out its decode steps."""

import torch
from torch import nn

from fastpatch.compat import portable
from fastpatch.generation import obstacles
from fastpatch.graphs.failures import NotReplayable
from fastpatch.sparse.rule import SparseLayer, plans_of


def check_model(model: nn.Module, device: torch.device) -> None:
    obstacles.check_model(model, device)
    if plans_of(model, SparseLayer):
        raise NotReplayable("it has sparse attention")
    for module in model.modules():
        if portable.is_flash(portable.implementation_of(module)):
            raise NotReplayable("transformers' flash attention unpads its input on the host")
        if vars(module).get("_is_fsdp_managed_module"):
            raise NotReplayable("it is sharded by FSDP")
