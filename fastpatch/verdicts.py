"""The first lines of the report: whether generate, forwards and training steps replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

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
from fastpatch.passes.routing import NOT_PAID_FOR
from fastpatch.patching.cures import with_cure
from fastpatch.patching.report import Replay

Check = Callable[[nn.Module, torch.device], None]


def replays_of(model: nn.Module) -> dict[str, Replay]:
    """For each kind of call that the model has."""
    found, modules = {}, list(model.modules())
    if any(map(generate_entry.can_replay, modules)):
        methods = list(filter(None, map(generate_entry.installed_on, modules)))[:1]
        histories = {method.model: method.history for method in methods}
        replay = _replay("generate", histories, [method.graphs.budget for method in methods], obstacles.check_model)
        is_unfused = not all(method.graphs.fuses for method in methods)
        found["generate"] = replace(replay, verdict=replay.verdict + f", unfused, as {FUSION_DIFFERS}" * is_unfused)
    if any(map(modeling.is_model, modules)):
        installed = pass_entry.installed_in(model)
        for use in pass_entry.FORWARD, pass_entry.TRAINING:
            passes = [method for method in installed if use in method.uses]
            histories = {method.model: method.histories[use] for method in passes}
            budgets = [method.graphs[use].budget for method in passes]
            found[use] = _replay(use, histories, budgets, pass_eligibility.check_model)
    return found


def _replay(use: str, histories: dict[nn.Module, History], budgets: list[CaptureBudget], check: Check) -> Replay:
    if not histories:
        return Replay(f'not replayed: cuda_graphs leaves out "{use}"')
    replayed = sum(history.replayed_calls for history in histories.values())
    unreplayed = sum((history.unreplayed_calls for history in histories.values()), Counter[str]())
    refusals = [reason for reason, _ in unreplayed.most_common() if reason not in (NOT_PAID_FOR, BEING_CHECKED)]
    if replayed:
        verdict = f"{replayed} of {replayed + unreplayed.total()} calls replayed"
    elif refusals:
        verdict = f"not replayed: {with_cure(refusals[0])}"
    elif obstacle := _obstacle_to_all(list(histories), check):
        verdict = f"will not replay: {with_cure(obstacle)}"
    elif NOT_PAID_FOR in unreplayed:
        verdict = "not replayed so far: no shape has lost as much time in eager calls as its recording would take"
    else:
        verdict = "nothing in the model's setup rules replay out; its first calls on a GPU decide"
    recordings = sum(budget.recordings for budget in budgets)
    seconds = sum(budget.spent for budget in budgets), sum(budget.saved for budget in budgets)
    return Replay(verdict, replayed, dict(unreplayed), recordings, *seconds)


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
