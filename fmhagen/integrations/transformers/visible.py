"""The mask that the Transformers backend hands to a model.

A model asks for a mask once a step, and passes it to the attention of each layer. Ours is no tensor but a description:
the band that a query sees, what narrows it, and where each sequence lies in its padding or among the others of its row.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

Band = tuple[int | None, int | None]

FULL: Band = (None, None)
BLOCK, SEQUENCE = "block", "sequence"  # the labels of images' tokens, and of packed sequences
OTHERWISE = 'use attn_implementation="sdpa" or "eager" for this'


class NotATensorError(ValueError, AttributeError):
    """A model computes with its mask. It is an AttributeError too, so that `hasattr` still answers."""

    def __init__(self, use: str) -> None:
        super().__init__(
            f"this model uses its attention mask as a tensor ({use}), to add a bias or to compute attention itself, "
            'and fmhagen gives it no mask tensor: use attn_implementation="eager" for this'
        )


class Spans(NamedTuple):
    """A padded batch as a ragged one, in which each row starts three sequences.

    They are its own queries and keys, the queries in its right padding, and the keys from there to the next row's.
    """

    queries: Tensor  # cu_seqlens_q
    keys: Tensor  # counted from the start of the row
    rows: Tensor


def query_starts(own: Tensor, q_length: int) -> Tensor:
    """`Spans.queries`, from how many queries of each row come before its right padding."""
    first = torch.arange(own.shape[0], device=own.device) * q_length
    return torch.stack((first, first + own.clamp(min=0), first + q_length), dim=1).flatten().int()


def _refuse_arithmetic(*_: object) -> NoReturn:
    raise NotATensorError("in arithmetic")


class Visible(NamedTuple):
    band: Band
    sizes: tuple[int, int, int] | None = None  # the batch, queries and keys that it holds for; None for any
    written: int | Tensor | None = None  # the keys up to the last query's own, if a static cache has more
    spans: Spans | None = None  # says `written` and `present` too, for a layer that can run as a ragged batch
    starts: Tensor | None = None  # of packed sequences, as cu_seqlens_k over the flattened batch
    where: str | None = None
    labels: dict[str, Tensor] | None = None
    present: Tensor | None = None  # (batch, keys), and 0 in the padding
    tensor: Tensor | None = None  # (batch, heads, queries, keys), for a mask that nothing else says

    @property
    def ndim(self) -> int:
        """Transformers leaves a mask alone unless it has two dimensions."""
        return 4

    def __getitem__(self, index: Any) -> Any:
        """Layers that compute only the last tokens take `mask[:, :, -n:, :]`."""
        if isinstance(index, int):
            return tuple.__getitem__(self, index)
        if not _takes_last_queries(index):
            raise NotATensorError("by indexing it")
        if self.sizes is None or not (start := index[2].start):
            return self
        batch, q_length, kv_length = self.sizes
        kept = min(-start, q_length) if start < 0 else max(q_length - start, 0)
        if (spans := self.spans) is not None:
            own = spans.queries[1::3] - spans.queries[::3] - (q_length - kept)
            spans = Spans(query_starts(own, kept), spans.keys, spans.rows)
        tensor = None if self.tensor is None else self.tensor[index]
        rest = (self.starts, self.where, self.labels, self.present, tensor)
        return Visible(self.band, (batch, kept, kv_length), self.written, spans, *rest)

    # As a plain tuple, it would answer the rest with an error about tuples, or with a wrong value.

    def __getattr__(self, name: str) -> NoReturn:
        raise NotATensorError(f"mask.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        raise NotATensorError(f"in torch's {function.__name__}")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tensor | int | float):
            _refuse_arithmetic()
        return isinstance(other, tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


for _name in ("add", "sub", "mul", "truediv", "and", "or", "xor"):
    setattr(Visible, f"__{_name}__", _refuse_arithmetic)
    setattr(Visible, f"__r{_name}__", _refuse_arithmetic)
for _name in ("lt", "le", "gt", "ge", "neg", "invert", "setitem"):
    setattr(Visible, f"__{_name}__", _refuse_arithmetic)


def _takes_last_queries(index: Any) -> bool:
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return False
    to_the_end = all(isinstance(each, slice) and each.stop is None and each.step is None for each in index)
    return to_the_end and all(each.start is None for each in index[:2] + index[3:])
