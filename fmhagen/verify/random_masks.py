"""Random labels, masks and indices, with blocks that are hidden, blocks that are wholly seen, and blocks of neither."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Interface
from fmhagen.verify.visibility import labels_of, positions, under_condition

MOST_CHOSEN_TILES = 12
_MASK_ELEMENTS = 2**24  # above which a mask is shared by the heads, then by the batch, and far above it by the rows
_SEEN_SHARES = (0.05, 0.2, 0.9)  # of the band under a condition: the least, what is aimed at, and the most

# The share of its keys that a block of each kind shows. One in a thousand tells "all" and "none" from "nearly".
_SHARES = (0.0, 0.0, 0.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.001, 0.999)
_HALF = _SHARES.index(0.5)


@dataclass(frozen=True)
class RandomMasks:
    """For one problem. Its tensors are as in `Inputs`: by sequence, and as long as the longest."""

    interface: Interface
    generator: torch.Generator
    rows: Sequence[int]
    keys: Sequence[int]
    heads: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.rows), self.heads, max(self.rows, default=1), max(self.keys, default=1)

    def tensors(self) -> dict[str, Tensor]:
        """Those that the interface takes."""
        makers: dict[str, Callable[[], Tensor]] = {"attn_mask": self.mask, "indices": self.indices}
        return self.labels() | {name: make() for name, make in makers.items() if name in self.interface.arguments}

    def labels(self) -> dict[str, Tensor]:
        """A label may stand for anything, so kinds of them are tried until the condition hides some keys, not all."""
        names, tried = labels_of(self.interface), []
        if not names:
            return {}
        least, aim, most = _SEEN_SHARES
        for small, placed in [(0.5, 0.3), (0.6, 0), (0, 1), (0.2, 0), (1, 0), (0.5, 0.3)]:
            labels = {name: self._runs(small, placed) for name in names}
            if least <= (share := self._seen_share(labels)) <= most:
                return labels
            tried.append((abs(math.log(max(share, 1e-9) / aim)), labels))
        return min(tried, key=lambda each: each[0])[1]

    def mask(self, shape: Sequence[int] | None = None) -> Tensor:
        """Its blocks are the kernel's tiles. A bias is 0 in half of them, and -inf where it hides."""
        batch, heads, rows, keys = shape = shape or self._mask_shape()
        tile_q, tile_kv = self.interface.tile_q, self.interface.tile_kv
        grid = (batch, heads, math.ceil(rows / tile_q), math.ceil(keys / tile_kv))

        def spread(blocks: Tensor) -> Tensor:
            return blocks[:, :, self._count(rows) // tile_q][..., self._count(keys) // tile_kv]

        # Most blocks are of one kind in every head, as a tile may hold several heads.
        shared = (batch, 1, *grid[2:])
        kinds = self._below(len(_SHARES), shared).where(self._uniform(shared) < 0.7, self._below(len(_SHARES), grid))
        kinds[:, :, :1, :1] = kinds[:, :, -1:, -1:] = _HALF  # so that a small problem has something to see
        seen = self._uniform(shape) < spread(torch.tensor(_SHARES, device=kinds.device)[kinds])
        seen &= (self._count(rows) % (3 * tile_q + 1) != 5).unsqueeze(1) & (self._count(keys) % (4 * tile_kv + 1) != 9)
        dtype = DTYPES[self.interface.arguments["attn_mask"].dtype]
        if dtype == torch.bool:
            return seen
        bias = (4 * self._uniform(shape) - 2).where(spread(self._uniform(grid) < 0.5), 0)
        return bias.masked_fill_(~seen, -math.inf).to(dtype)

    def indices(self, chosen: int | None = None) -> Tensor:
        """In no order and with repeats. Most are in their row's band, and some rows start or end with many -1."""
        batch, _, rows, keys = self.shape
        chosen = max(1, min(keys, MOST_CHOSEN_TILES * self.interface.tile_kv)) if chosen is None else chosen
        shape, (start, end), inside = (batch, rows, chosen), self._band(), self.indices_in_band(chosen)
        edges = torch.where(self._uniform(shape) < 0.5, start - 1, end)
        kind = self._uniform(shape)
        indices = inside.where(kind < 0.85, edges.where(kind < 0.9, self._below(keys + 1, shape) - 1))
        turn, cut = (self._count(rows) % 7).unsqueeze(1), self._below(chosen + 1, (batch, rows, 1))
        early = self._count(chosen) < cut
        return indices.masked_fill((turn == 1) & ~early | (turn == 3) & early | (turn == 5) & (cut % 4 == 0), -1).int()

    def indices_in_band(self, chosen: int) -> Tensor:
        start, end = self._band()
        return start + (self._uniform((len(self.rows), self.shape[2], chosen)) * (end - start)).int()

    def _band(self) -> tuple[Tensor, Tensor]:
        """Where each row's keys start and end, as (batch, rows, 1)."""
        mask, (row_counts, key_counts) = self.interface.mask, self._lengths()
        diagonal = positions(mask, slice(0, self.shape[2]), 0, row_counts, key_counts).q[:, 0].int()
        start = torch.zeros_like(diagonal) if mask.left is None else (diagonal - mask.left).clamp(min=0)
        last = key_counts.view(-1, 1, 1)
        return start, last if mask.right is None else (diagonal + mask.right + 1).minimum(last)

    def _mask_shape(self) -> tuple[int, ...]:
        """Problems of one size get masks of one shape."""
        batch, heads, rows, keys = self.shape
        fitting = [(batch, heads), (batch, heads), (batch, 1), (1, heads), (1, 1)]
        fitting = [each for each in fitting if math.prod(each) * rows * keys <= _MASK_ELEMENTS] or [(1, 1)]
        leading = random.Random(str(self.shape)).choice(fitting)
        return (*leading, rows if rows * keys <= 16 * _MASK_ELEMENTS else 1, keys)

    def _runs(self, small: float, placed: float) -> Tensor:
        """Long runs, and stretches of short ones. Those shares of them are 1 to 3, or a position. The rest are 0."""
        batch, _, _, keys = self.shape
        shape, tile = (batch, keys), max(self.interface.tile_q, self.interface.tile_kv)
        long = max(1, min(keys / 3, max(3 * tile, keys / 16)))
        stretch = (self._count(keys) + self._below(8 * tile, (batch, 1))) % (8 * tile) < tile // 2
        runs = (self._uniform(shape) < torch.where(stretch, 1 / 9, 1 / long)).cumsum(1).clamp(max=max(keys - 1, 0))
        kind = self._uniform(shape)
        values = (1 + self._below(3, shape)).where(kind < small, self._below(keys + 1, shape) * (kind < small + placed))
        return values.gather(1, runs).int()

    def _seen_share(self, labels: dict[str, Tensor]) -> float:
        """Of the band, in a sample of the sequences and of the rows."""
        _, heads, rows, keys = self.shape
        row_counts, key_counts = (each[:8] for each in self._lengths())
        band = positions(self.interface.mask, slice(0, rows, 1 + rows // 32), keys, row_counts, key_counts)
        sample = {name: label[:8] for name, label in labels.items()}
        seen = under_condition(band, str(self.interface.where), sample, key_counts, self._count(min(heads, 4))).seen
        pairs = int(band.seen.sum()) * seen.shape[1]
        return int(seen.sum()) / pairs if pairs else _SEEN_SHARES[1]

    def _lengths(self) -> tuple[Tensor, Tensor]:
        rows, keys = (torch.tensor(each, device=self.generator.device).int() for each in (self.rows, self.keys))
        return rows, keys

    def _count(self, length: int) -> Tensor:
        return torch.arange(length, device=self.generator.device)

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.generator.device)

    def _below(self, limit: int, shape: Sequence[int]) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, device=self.generator.device)
