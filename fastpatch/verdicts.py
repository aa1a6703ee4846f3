"""The first lines of the report: whether generate, forwards and training steps replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from fastpatch.compat import modeling
from fastpatch.generation import entry as generate_entry
from fastpatch.generation import obstacles
from fastpatch.generation.step_runs import FUSION_DIFFERS
from fastpatch.graphs.failures import BEING_CHECKED, NotReplayable
from fastpatch.graphs.outcome import History
from fastpatch.graphs.payoff import CaptureBudget
from fastpatch.graphs.recording import device_obstacle
from fastpatch.passes import eligibility as pass_eligibility
from fastpatch.passes import entry as pass_entry
from fastpatch.passes.parts import other_models_in
from fastpatch.passes.routing import NOT_PAID_FOR
from fastpatch.patching.cures import with_cure
from fastpatch.patching.report import Replay

Check = Callable[[nn.Module, torch.device], None]


class Tally(NamedTuple):
    """The counters of one kind of call. They do not refer to the model."""

    histories: list[History]
    budgets: list[CaptureBudget]

    @property
    def calls(self) -> int:
        return sum(history.replayed_calls + history.unreplayed_calls().total() for history in self.histories)

    def replay(self, find_obstacle: Callable[[], str | None] = lambda: None) -> Replay:
        """`find_obstacle` is asked if no call has shown yet whether the model replays."""
        replayed = sum(history.replayed_calls for history in self.histories)
        unreplayed = sum((history.unreplayed_calls() for history in self.histories), Counter[str]())
        refusals = [reason for reason, _ in unreplayed.most_common() if reason not in (NOT_PAID_FOR, BEING_CHECKED)]
        if replayed:
            verdict = f"{replayed} of {replayed + unreplayed.total()} calls replayed"
        elif refusals:
            verdict = f"not replayed: {with_cure(refusals[0])}"
        elif obstacle := find_obstacle():
            verdict = f"will not replay: {with_cure(obstacle)}"
        elif NOT_PAID_FOR in unreplayed:
            verdict = "not replayed so far: no shape has lost as much time in eager calls as its recording would take"
        else:
            verdict = "nothing in the model's setup rules replay out; its first calls on a GPU decide"
        recordings = sum(budget.recordings for budget in self.budgets)
        seconds = sum(budget.spent for budget in self.budgets), sum(budget.saved for budget in self.budgets)
        return Replay(verdict, replayed, dict(unreplayed), recordings, *seconds)


def _methods(model: nn.Module) -> dict[str, list[Any]]:
    """Our methods on the model and its parts, for each kind of call that it has."""
    found: dict[str, list[Any]] = {}
    modules = list(model.modules())
    if any(map(generate_entry.can_replay, modules)):
        found[generate_entry.GENERATE] = list(filter(None, map(generate_entry.installed_on, modules)))[:1]
    uses = (pass_entry.FORWARD, pass_entry.TRAINING) if any(map(modeling.is_model, modules)) else ()
    installed = pass_entry.installed_in(model)
    for use in uses or (pass_entry.FORWARD,) * any(True for _ in other_models_in(model)):
        found[use] = [method for method in installed if use in method.uses]
    return found


def _tally(use: str, methods: list[Any]) -> Tally:
    if use == generate_entry.GENERATE:
        return Tally([method.history for method in methods], [method.graphs.budget for method in methods])
    return Tally([method.histories[use] for method in methods], [method.graphs[use].budget for method in methods])


def tallies_of(model: nn.Module) -> dict[str, Tally]:
    """For each kind of call that the model has."""
    return {use: _tally(use, methods) for use, methods in _methods(model).items()}


def replays_of(model: nn.Module) -> dict[str, Replay]:
    """For each kind of call that the model has."""
    return {use: _replay(use, methods) for use, methods in _methods(model).items()}


def _replay(use: str, methods: list[Any]) -> Replay:
    if not methods:
        return Replay(f'not replayed: cuda_graphs leaves out "{use}"')
    check = obstacles.check_model if use == generate_entry.GENERATE else pass_eligibility.check_model
    replay = _tally(use, methods).replay(lambda: _obstacle_to_all([method.model for method in methods], check))
    is_unfused = use == generate_entry.GENERATE and not all(method.graphs.fuses for method in methods)
    return replace(replay, verdict=replay.verdict + f", unfused, as {FUSION_DIFFERS}" * is_unfused)


def _obstacle_to_all(models: Sequence[nn.Module], check: Check) -> str | None:
    """From what shows without a call. `models` has the outermost first; any one of them would do."""
    obstacles = [_obstacle(model, check) for model in models]
    return obstacles[0] if all(obstacles) else None


def _obstacle(model: nn.Module, check: Check) -> str | None:
    device = next(model.parameters(), torch.empty(0)).device
    # On the meta device it has no weights yet, or is offloaded.
    if device.type != "meta" and (obstacle := device_obstacle(device)):
        return obstacle
    try:
        check(model, device)
    except NotReplayable as failure:
        return str(failure)
    return None
