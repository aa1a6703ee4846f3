"""A decode step's new token on its way to attention: its norms and RoPE, and its cache write.

`attend` does those steps in the attention's launch, and writes every step's output.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fastpatch.ops.attention import decode, rope
from fastpatch.ops.attention.cache_write import cache_write
from fastpatch.ops.attention.pages import pages_behind
from fastpatch.ops.core.layout import aligned


class Rotation(NamedTuple):
    """A call of `rope_op` on one token in each row, with contiguous outputs that are yet to be written."""

    operands: tuple[Any, ...]  # q, k, cos, sin and the two weights
    settings: tuple[Any, ...]
    outputs: tuple[Tensor, Tensor]

    @staticmethod
    def fits_kernel(operands: tuple[Any, ...], settings: tuple[Any, ...]) -> bool:
        (q, _, cos, *_), (dtype, _, transposed, span, *_) = operands, settings
        return (
            all(x is None or x.dtype is dtype for x in operands)
            and (q.shape[1], cos.shape[2] % 16, transposed) == (1, 0, False)
            and span != rope.ALL_HEADS
            and q.numel() > 0
            and not decode.decode_limit(q, q, q)
        )


class Write(NamedTuple):
    """The arguments of `cache_write`, for one token in each row."""

    keys: Tensor
    values: Tensor
    new_keys: Tensor
    new_values: Tensor
    position: Tensor

    def fits_kernel(self) -> bool:
        keys, values, *new = self[:4]
        return (
            (keys.shape, keys.stride()) == (values.shape, values.stride())
            and all(x.shape == (*keys.shape[:2], 1, keys.shape[3]) and x.dtype is keys.dtype for x in new)
            and not decode.decode_limit(self.new_keys, keys, values)
            and all(pages_behind(x) or aligned(x) is x for x in (keys, values))
        )


@dataclass
class NewToken:
    rotation: Rotation | None = None
    write: Write | None = None  # after a rotation, of its keys

    def _run_apart(self) -> None:
        if rotation := self.rotation:
            for out, result in zip(rotation.outputs, rope.rope_op(*rotation.operands, *rotation.settings), strict=True):
                out.copy_(result)
        if self.write:
            cache_write(*self.write)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *others: Any, is_settled: bool) -> Tensor:
        """`decode_attention` on the write's cache, and on the rotation's queries. Its kernel must take them."""
        if not q.is_cuda:
            self._run_apart()
            return decode.decode_attention(q, k, v, *others)
        token: tuple[Any, ...] = decode.NO_TOKEN
        rotation: tuple[Any, ...] = decode.NO_ROTATION
        if self.write:
            k, v, new_keys = self.write[:3]  # another view of the cache might be copied, and the token with it
            if self.rotation:
                operands: list[Any] = [x if x is None else aligned(x) for x in self.rotation.operands]
                q, new_keys, *tables = operands
                q, new_keys = q.transpose(1, 2), new_keys.transpose(1, 2)
                _, interleaved, _, span, *norm = self.rotation.settings
                rotation = *tables, *self.rotation.outputs, interleaved, span != rope.NO_NORM, *norm
                is_settled = is_settled and all(
                    x is y for x, y in zip(tables[2:], self.rotation.operands[4:], strict=True)
                )
            token = aligned(new_keys), aligned(self.write.new_values), self.write.position.view(1)
        return decode.launch_decode_attention(q, k, v, *others, is_settled=is_settled, token=token, rotation=rotation)
