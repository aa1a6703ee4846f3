"""What the checks of one decode step have shown, which spares the steps that differ from it only in their sizes."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from fastpatch.generation.outputs import StepOutputs
from fastpatch.graphs.host_reads import Noted
from fastpatch.graphs.layers import EqualLayers
from fastpatch.programs.decode.lookahead import Reads

_LONGEST_WAIT = 2.0  # seconds


@dataclass
class Precedent:
    """It belongs to one state of a model, and keeps none of its weights alive."""

    fuses: bool  # whether the steps run on our decode kernels
    repeats_layers: bool  # whether equal layers may share a program
    outputs: StepOutputs = field(init=False)  # set by the first check
    precision: torch.dtype = torch.float32
    weights: frozenset[int] = frozenset()  # the storages that no step writes
    layers: EqualLayers = field(default_factory=EqualLayers)
    agreeing_experts: dict[Hashable, bool] = field(default_factory=dict)  # whether each kind may run on our kernel
    needs_mask: bool = False  # though the call gives none
    noted: Noted | None = None  # None if what the step reads on the host may differ at another size
    reads: list[Reads] = field(default_factory=list)  # the order in which its launches read the weights
    saving: float = 0.0  # the seconds that a replay saves on an eager step
    capacities: set[Hashable] = field(default_factory=set)  # at which a static cache has given stock's logits
    launches: set[Hashable] = field(default_factory=set)  # the sequences of kernels that have given them too


class Precedents:
    """Those of one state of a model, by the form of their steps."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Precedent] = {}
        self._claims: dict[Hashable, tuple[int, threading.Event]] = {}  # each with the thread that is at work on it

    def find(self, form: Hashable) -> Precedent | None:
        """If there is none, the caller gets to make one, and must then `settle`.

        Threads that arrive meanwhile wait for that one, as following it takes a tenth of the time.
        """
        if form not in self._found:
            thread, is_settled = self._claims.setdefault(form, (threading.get_ident(), threading.Event()))
            if thread != threading.get_ident() and not is_settled.wait(_LONGEST_WAIT):
                is_settled.set()  # its callbacks may be waiting for us
        return self._found.get(form)

    def settle(self, form: Hashable, precedent: Precedent | None) -> None:
        """Takes the precedent for this form, or learns that there is none for now."""
        if precedent:
            self._found[form] = precedent
        thread, is_settled = self._claims.get(form, (None, None))
        if is_settled and (precedent or thread == threading.get_ident()):
            self._claims.pop(form, None)
            is_settled.set()

    def withdraw(self, form: Hashable) -> None:
        self._found.pop(form, None)
