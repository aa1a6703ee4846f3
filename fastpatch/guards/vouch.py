"""Says why the user's code must run as written: it uses something that cannot be watched, or has another effect."""

import itertools
from collections.abc import Iterable, Iterator, Set
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

import torch
from torch import Tensor, nn

from fastpatch.guards.lines import Line, lines_of
from fastpatch.guards.origins import Origin, home_of, origin_of
from fastpatch.guards.purity import IMPURE_BUILTINS, is_opaque
from fastpatch.guards.snapshots import LARGEST_BY_VALUE, can_change_in_place
from fastpatch.guards.trace import Function
from fastpatch.guards.walk import Place, Walk, label_of

_UNWATCHED_ATTRIBUTES = frozenset({"grad", "_version", "__dict__"})
UNREACHED = "is called in a way that cannot be watched"  # or has only interrupted the call, as a finaliser does
_AUTOGRAD_HOOKS = frozenset({"register_hook", "register_prehook", "retain_grad"})
_MUTATORS = frozenset("add append appendleft clear extend insert pop popitem remove setdefault update".split())  # noqa: SIM905
_EFFECTS = frozenset({"print", "input", "open", "exec"})
_MESSAGES = frozenset({"print", "warn", "logger", "logging"})


def _lines_that_ran(function: Function) -> list[Line]:
    return [line for number, line in lines_of(function.code).items() if number in function.lines]


def _names_of(lines: Iterable[Line]) -> set[str]:
    return set().union(*(line.names for line in lines))


def _name_of(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name).replace(".<locals>", "")  # Python 3.10 has only the latter


def _used_places(walk: Walk, functions: list[Function], names: Set[str]) -> Iterator[tuple[str, Place]]:
    """All that these functions can get to by these names, each with the last name on the way."""
    given = {key for function in functions for key in function.arguments} | set(map(id, walk.modules))
    starts = [walk.scopes[id(function.scope)] for function in functions]
    starts += [place for function in functions for place in walk.functions.get(function.code, ())]
    starts += [place for key, place in walk.places.items() if key in given]
    ran, seen = {function.code for function in functions}, set(starts)
    pending = [(label_of(place.path), place) for place in starts]
    while pending:
        label, place = pending.pop()
        yield label, place
        is_library_function = isinstance(place.value, FunctionType) and place.value.__code__ not in ran
        for name, reached in place.leads_to:
            if is_library_function and reached.value is not vars(place.value).get("__wrapped__"):
                continue
            if reached not in seen and (name is None or name in names):
                seen.add(reached)
                pending.append((name or label, reached))


def _description(label: str, value: object) -> str:
    kind = getattr(value, "__name__", None) if callable(value) else None
    return kind or f"{label} (a {type(value).__name__})".strip()


def obstacle(
    walk: Walk, ran: Iterable[Function], device: torch.device | None = None, *, skips_backward: bool = False
) -> str | None:
    """None if the code that ran may be skipped while what the walk found is unchanged.

    Tensors on `device` are read in place by a replay. An effect on something that the walk found is not seen here: the
    caller sees it as a change. With `skips_backward`, the code that autograd would run for this call is skipped too.
    """
    functions = [function for function in ran if function.origin is Origin.USER and function.lines]
    lines = {function.code: _lines_that_ran(function) for function in functions}
    nested = {constant for code in walk.followed for constant in code.co_consts if isinstance(constant, CodeType)}
    for function in functions:
        code, own = function.code, lines[function.code]
        impure = IMPURE_BUILTINS.intersection(x for line in own for x in line.builtins) - function.scope.keys()
        impure |= _names_of(own) & (_UNWATCHED_ATTRIBUTES | (_AUTOGRAD_HOOKS if skips_backward else set()))
        if impure:
            return f"{_name_of(code)} uses {min(impure)}, which must run on each call"
        if any(line.computes_a_name for line in own):
            return f"{_name_of(code)} computes the name of an attribute, so its reads cannot be watched"
        if code not in walk.functions and code not in nested:
            return f"{_name_of(code)} {UNREACHED}"
    names = _names_of(itertools.chain(*lines.values()))
    for label, place in _used_places(walk, functions, names) if functions else ():
        value = place.value
        is_unwatched = isinstance(value, Tensor) and value.device != device and value.numel() > LARGEST_BY_VALUE
        has_backward = skips_backward and isinstance(value, type) and issubclass(value, torch.autograd.Function)
        if is_unwatched or has_backward or is_opaque(value, names):
            user = next((code for code, own in lines.items() if label in _names_of(own)), functions[0].code)
            return f"{_name_of(user)} uses {_description(label, value)}, which cannot be watched"
    return None


def effect_outside(module: nn.Module, *, allows_messages: bool) -> str | None:
    """What the user's code in a module's forward may do outside the module, found without running it.

    A probe runs that code on a copy of the module, so this is what would leak from a probe.
    """
    files = {home_of(x) for base in type(module).__mro__ if (x := vars(base).get("forward"))} | {home_of(module)}

    def is_followed(function: FunctionType) -> bool:
        home = home_of(function)
        return is_users_own(function) or (home in files and origin_of(home) >= Origin.LIBRARY and _is_plain(function))

    walk = Walk([module], (), also_follows=is_followed)
    functions = [Function(*pair) for pair in walk.followed.items() if origin_of(pair[1].get("__name__")) is Origin.USER]
    lines = [line for function in functions for line in lines_of(function.code).values()]
    names = _names_of(lines) - (_MESSAGES if allows_messages else set())
    if impure := _EFFECTS.intersection(names, (name for line in lines for name in line.builtins)):
        return f"its code uses {min(impure)}"
    writes = any(line.assigns_inside for line in lines) or not names.isdisjoint(_MUTATORS)
    if any(line.assigns_outside for line in lines):
        return "its code assigns to a global or to a closure"
    for label, place in _used_places(walk, functions, names) if functions else ():
        value = place.value
        is_shared = place.root is not module or "__closure__" in place.path
        if is_opaque(value, names) or (writes and is_shared and _is_users_state(place)):
            return f"its code uses {_description(label, value)}, which a probe might change"
    return None


def _is_plain(function: FunctionType) -> bool:
    """Whether a function may be part of a forward. Constructors and their like are reached by name, but never run."""
    return not function.__name__.startswith("__") or function.__name__ in ("__call__", "__getattr__", "__getitem__")


def is_users_own(function: FunctionType) -> bool:
    """Whether a function is the user's, and in no installed package, whose code may lead on without end."""
    is_installed = "-packages" in function.__code__.co_filename
    return origin_of(home_of(function)) is Origin.USER and not is_installed and _is_plain(function)


def _is_users_state(place: Place) -> bool:
    """Whether this is a container or an object of the user's, or a class or Python module that is used as one."""
    value, root = place.value, place.root
    if origin_of(root if isinstance(root, str) else home_of(root)) is not Origin.USER:
        return False
    if isinstance(value, ModuleType):
        return bool(place.path) and origin_of(value.__name__) is Origin.USER
    if isinstance(value, type):
        return not issubclass(value, nn.Module)
    is_record = isinstance(value, SimpleNamespace) or origin_of(home_of(value)) is Origin.USER
    return can_change_in_place(value) or (is_record and bool(place.path) and not callable(value))
