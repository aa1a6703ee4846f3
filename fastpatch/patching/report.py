"""What patch_report returns, and how it prints."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

NOT_CALLED = "generate has not been called"
REPLAY_OFF = "cuda_graphs is off, or the model has no stock generate"


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    reason: str  # why it was skipped, or what it now runs as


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
    # All generate calls since patching: those that replayed any step, and the others by reason.
    replayed_calls: int = 0
    unreplayed_calls: Mapping[str, int] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"unreplayed_calls": {}} | state)  # older pickles have no counts

    def __repr__(self) -> str:
        rows = [*_grouped("patched", self.patched), *_grouped("skipped", self.skipped)]
        lines = aligned(rows)
        title = f"fastpatch: {len(self.patched)} patched, {len(self.skipped)} skipped"
        title += f"; backend {self.backend} ({self.backend_reason})"
        if self.replay_reason not in (NOT_CALLED, REPLAY_OFF):
            lines.append(f"last generate: {'' if self.replayed else 'not replayed: '}{self.replay_reason}")
        if (calls := self.replayed_calls + sum(self.unreplayed_calls.values())) > 1:
            lines.append(f"generate calls: {self.replayed_calls} of {calls} replayed")
            lines += [f"  {count} did not: {reason}" for reason, count in self.unreplayed_calls.items()]
        reached = {"prefill": self.prefill_density, "decode": self.decode_density}
        if parts := [f"{density:.2f} in {phase}" for phase, density in reached.items() if density is not None]:
            lines.append(f"sparse attention's density: {', '.join(parts)}")
        return "\n  ".join([title, *(line.rstrip() for line in lines)])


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
