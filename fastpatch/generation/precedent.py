"""What the checks of one decode step have shown, which spares the steps that differ from it only in their sizes."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from fastpatch.graphs.fusion.lookahead import Reads
from fastpatch.graphs.host_reads import Noted
from fastpatch.graphs.layers import EqualLayers


@dataclass
class Precedent:
    """It belongs to one state of a model, and keeps none of its weights alive."""

    fuses: bool  # whether the steps run on our decode kernels
    repeats_layers: bool  # whether equal layers may share a program
    output_class: Any = None
    output_name: str = ""
    weights: frozenset[int] = frozenset()  # the storages that no step writes
    layers: EqualLayers = field(default_factory=EqualLayers)
    agreeing_experts: dict[Hashable, bool] = field(default_factory=dict)  # whether each kind may run on our kernel
    needs_mask: bool = False  # though the call gives none
    noted: Noted | None = None  # None if what the step reads on the host may differ at another size
    reads: list[Reads] = field(default_factory=list)  # the order in which its launches read the weights
    saving: float = 0.0  # the seconds that a replay saves on an eager step
    capacities: set[Hashable] = field(default_factory=set)  # at which a static cache has given stock's logits
    launches: set[Hashable] = field(default_factory=set)  # the sequences of kernels that have given them too
