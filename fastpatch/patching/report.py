"""What patch_report returns, and how it prints."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fastpatch.pickles import pickled_as

REPLAY_OFF = "cuda_graphs is off, or the model has no stock generate"


@pickled_as("Entry")
@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    reason: str  # why it was skipped, or what it now runs as


@pickled_as("Replay")
@dataclass(frozen=True)
class Replay:
    """Of one kind of call, since patching."""

    verdict: str  # whether it replays; if not, why, and what to do
    replayed: int = 0
    unreplayed: Mapping[str, int] = field(default_factory=dict)  # by reason
    recordings: int = 0
    recording_seconds: float = 0.0  # with the checks, and with any attempts that failed
    saved_seconds: float = 0.0  # by the replays; an estimate from one eager and one replayed run of each graph


@pickled_as("Programs")
@dataclass(frozen=True)
class Programs:
    """Of the calls of layers outside any graph, since patching."""

    calls: int = 0
    served: int = 0  # by a program
    refused: Mapping[str, int] = field(default_factory=dict)  # the layers that have had to run as written, by reason
    packed: int = 0  # of those served, the calls that ran on real tokens alone
    padded: Mapping[str, int] = field(default_factory=dict)  # the layers that could not skip padding, by reason

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"padded": {}} | state)  # Older pickles lack it.


@pickled_as("PatchReport")
@dataclass(frozen=True, repr=False)
class PatchReport:
    patched: list[Entry]
    skipped: list[Entry]
    backend: str  # "cuda" or "torch"
    backend_reason: str
    replayed: bool  # whether the last generate call replayed any steps
    replay_reason: str
    # The share of visible key blocks that sparse attention kept since the last prompt began. None if it stayed dense.
    prefill_density: float | None = None
    decode_density: float | None = None
    # For "generate", "forward" and "training". Counting a call does not make two reports unequal.
    replays: Mapping[str, Replay] = field(default_factory=dict, compare=False)
    left_stock: list[Entry] = field(default_factory=list)  # the large parts for which there is no patch
    programs: Programs = field(default_factory=Programs, compare=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"replays": {}, "left_stock": [], "programs": Programs()} | state)  # older pickles lack these

    @property
    def gains_nothing(self) -> bool:
        """Whether all calls so far have run stock's kernels, and no patch promises otherwise."""
        has_only_refusals = self.programs.calls > 0 and not self.programs.served
        kernels = [x for x in self.patched if not (has_only_refusals and x.kind == "residual")]
        return not (kernels or any(replay.replayed for replay in self.replays.values()))

    def __repr__(self) -> str:
        calls = [("gain", "none so far: no kernel of ours runs in it, and no call has replayed")] * self.gains_nothing
        for use, replay in self.replays.items():
            calls.append((use, replay.verdict))
            if replay.replayed or len(replay.unreplayed) > 1:
                calls += [("", f"{count} did not: {reason}") for reason, count in replay.unreplayed.items()]
            if replay.recordings:
                cost = f"{replay.recording_seconds:.2f} s, and replays have saved about {replay.saved_seconds:.2f} s"
                calls.append(("", f"{replay.recordings} recording{'s' * (replay.recordings > 1)} took {cost}"))
            if use == "generate" and self.replayed:
                calls.append(("", f"in the last, {self.replay_reason}"))
        if (programs := self.programs).calls:
            calls.append(("programs", f"ran {programs.served} of {programs.calls} calls of layers"))
            calls += [("", f"not in {count}, as the layer {reason}") for reason, count in programs.refused.items()]
        if programs.packed or programs.padded:
            calls.append(("packed", f"{programs.packed} calls of layers ran on real tokens alone"))
            calls += [("", f"not in {count}, as the layer {reason}") for reason, count in programs.padded.items()]
        lines = [f"fastpatch: backend {self.backend} ({self.backend_reason})", *aligned(calls)]
        rows = [*_grouped("patched", self.patched), *_grouped("skipped", self.skipped)]
        lines += [f"modules: {len(self.patched)} patched, {len(self.skipped)} skipped"]
        lines += aligned([*rows, *_grouped("stock", self.left_stock)])
        reached = {"prefill": self.prefill_density, "decode": self.decode_density}
        if parts := [f"{density:.2f} in {phase}" for phase, density in reached.items() if density is not None]:
            lines.append(f"sparse attention's density: {', '.join(parts)}")
        return "\n  ".join(lines)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _grouped(status: str, entries: list[Entry]) -> Iterator[tuple[str, ...]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        groups.setdefault((entry.kind, entry.reason), []).append(entry.name or "(the model)")
    for (kind, reason), names in groups.items():
        patterns = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names))
        where = names[0] if len(names) == 1 else patterns[0] + (", ..." if len(patterns) > 1 else "")
        yield status, f"{len(names):>3}", kind, where, reason
