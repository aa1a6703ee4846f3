"""The settings of sparse attention."""

from dataclasses import dataclass

from fastpatch.ops.core.checks import check_int, check_number

# Below these, on an H200 at the densities of real text, selection costs about as much as skipping saves.
_PREFILL_MIN_LENGTH, _DECODE_MIN_LENGTH = 8192, 32768


@dataclass(frozen=True, kw_only=True)
class SparseAttentionConfig:
    """Which blocks of keys attention skips. The result is approximate.

    A block is kept if its estimated share of the attention is at least `threshold` times the even share, so 0 keeps
    all. `max_density` caps the share of blocks that is kept, best first. Texts under `min_length` tokens stay dense;
    None means 8192 in prefill and 32768 in decode.
    """

    threshold: float = 0.5
    max_density: float | None = None
    min_length: int | None = None

    def __post_init__(self) -> None:
        check_number("threshold", self.threshold, minimum=0)
        if self.max_density is not None:
            check_number("max_density", self.max_density)
            if not 0 < self.max_density <= 1:
                raise ValueError(f"max_density: expected a share above 0 and up to 1, got {self.max_density}")
        if self.min_length is not None:
            check_int("min_length", self.min_length)
            if self.min_length < 0:
                raise ValueError(f"min_length: expected a number of tokens, got {self.min_length}")


def as_config(name: str, value: object) -> SparseAttentionConfig:
    if value is not True and not isinstance(value, SparseAttentionConfig):
        raise TypeError(f"{name}: expected True or a SparseAttentionConfig, got {value!r}")
    return SparseAttentionConfig() if value is True else value


def fewest_keys(config: SparseAttentionConfig, queries: int) -> int:
    """The number of keys from which attention is sparse. A decode step needs one more, for its own key."""
    default = _DECODE_MIN_LENGTH if queries == 1 else _PREFILL_MIN_LENGTH
    return (default if config.min_length is None else int(config.min_length)) + (queries == 1)
