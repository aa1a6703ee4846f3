"""What we rely on in diffusers, timm and torchvision, none of which is ever imported here."""

import sys
from typing import Any

from torch import nn

# The Python modules with their models' code, which like transformers' has no effect in a call but logging. The rest
# counts as the user's code: diffusers' hooks, for one, keep results between calls.
MODEL_CODE = ("diffusers.models.", "timm.models.", "timm.layers.", "torchvision.models.", "torchvision.ops.")
PLUMBING = ("diffusers.utils.", "diffusers.configuration_utils", "diffusers.models.modeling_utils")


def models_of_pipeline(value: object) -> dict[str, nn.Module]:
    """By their names. Empty for anything but one of diffusers' pipelines."""
    homes = {"pipelines.pipeline_utils": "DiffusionPipeline", "modular_pipelines.modular_pipeline": "ModularPipeline"}
    if not any(isinstance(value, getattr(sys.modules.get(f"diffusers.{x}"), name, ())) for x, name in homes.items()):
        return {}
    return {name: part for name, part in vars(value).items() if isinstance(part, nn.Module)}


def saved_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The tables and names under which diffusers' hooks, as for group offloading, keep the forward that they wrap."""
    tables = [x.__dict__ for x in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())]
    return [(table, name) for table in tables for name in ("forward", "original_forward") if table.get(name)]


def has_attention_processor(module: nn.Module) -> bool:
    """Whether this is one of diffusers' attention modules, whose forward leaves the work to another object."""
    return hasattr(module, "set_processor") and callable(getattr(module, "processor", None))
