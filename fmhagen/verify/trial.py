"""The bench on which one case tries one kernel: inputs, guarded outputs, and a record of what went wrong."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fmhagen.runtime.kernel import Kernel
from fmhagen.runtime.partial import Partial, merge
from fmhagen.runtime.tensors import DTYPES
from fmhagen.verify.judge import Expected

GUARD_BYTES = 2**16
# All ones is a NaN in every float type, and not the NaN that arithmetic produces.
POISON = 0xFF


class Inputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    def __str__(self) -> str:
        (batch, seq_q, heads_q, _), (_, seq_k, heads_kv, _) = self.q.shape, self.k.shape
        return f"batch {batch}, {seq_q} x {seq_k}, heads {heads_q}/{heads_kv}"


class Trial:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = replace(kernel, launch=self._spy_on(kernel.launch), allocate=self._allocate)
        self.interface = kernel.interface
        self.device = next(iter(kernel.sm_counts))
        self.dtype = DTYPES[self.interface.dtype]
        self.out_dtype = self.dtype if self.interface.normalized else torch.float32
        self.misses: list[str] = []
        self.checks = 0
        self.worst_error = 0.0
        self.launches: list[list[int]] = []  # the addresses of the tensors of each
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._guarded: list[tuple[torch.Tensor, torch.Tensor]] = []

    def size(self, native: int, emulated: int) -> int:
        return emulated if self.kernel.emulated else native

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self.dtype, device=self.device)

    def inputs(self, seq_q: int, seq_k: int, batch: int = 1, heads: tuple[int, int] = (2, 2)) -> Inputs:
        return Inputs(
            self.random(batch, seq_q, heads[0], self.interface.head_dim_qk),
            self.random(batch, seq_k, heads[1], self.interface.head_dim_qk),
            self.random(batch, seq_k, heads[1], self.interface.head_dim_v),
        )

    def as_passed(self, inputs: Inputs) -> Inputs:
        """Cases always make a V. A kernel that reads V from K gets that view of K in its place."""
        return inputs._replace(v=inputs.k[..., : self.interface.head_dim_v]) if self.interface.v_is_k else inputs

    def out_shape(self, inputs: Inputs) -> tuple[int, ...]:
        return (*inputs.q.shape[:3], self.interface.head_dim_v)

    def poisoned(
        self, shape: Sequence[int], dtype: torch.dtype, view: Callable[[torch.Tensor], torch.Tensor] = lambda t: t
    ) -> torch.Tensor:
        """A view of NaN-filled memory. The next check fails if anything around the view was written."""
        size = math.prod(shape) * dtype.itemsize
        memory = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=self.device)
        tensor = view(memory[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape))
        self._guarded.append((memory, tensor))
        return tensor

    def call(
        self, inputs: Inputs, scale: float | None = None, out: torch.Tensor | None = None, ctas: int | None = None
    ) -> tuple[torch.Tensor, ...]:
        """Every tensor that the kernel returns."""
        kernel = self.kernel.limited_to(ctas) if ctas else self.kernel
        result = kernel(*self.as_passed(inputs), scale=scale, out=out, return_lse="lse" in self.interface.tensors)
        return result if isinstance(result, tuple) else (result,)

    def check(
        self,
        inputs: Inputs,
        note: str = "",
        scale: float | None = None,
        out: torch.Tensor | None = None,
        ctas: int | None = None,
    ) -> torch.Tensor:
        """Run the kernel, judge the result, and return the normalized output."""
        label = f"{inputs}, {note}" if note else str(inputs)
        result = self.call(inputs, scale, out, ctas)
        self.require(out is None or result[0] is out, f"{label}: the result is not the tensor passed as out")
        if isinstance(result, Partial):
            empty = result.row_sum == 0
            self.require(torch.equal(empty, result.row_max.isneginf()), f"{label}: row_max and row_sum disagree")
            result = merge([result])
        return self.judge(inputs, result, label, scale)

    def judge(
        self, inputs: Inputs, result: Sequence[torch.Tensor], label: str, scale: float | None = None
    ) -> torch.Tensor:
        scale = self.interface.head_dim_qk**-0.5 if scale is None else scale
        expected = Expected.of(*self.as_passed(inputs), self.interface.mask, scale)
        out = result[0].clone()
        self.checks += 1
        self.worst_error = max(self.worst_error, expected.relative_error(out))
        self.misses += [f"{label}: {miss}" for miss in expected.misses(*result)]
        self.require(self._guards_are_whole(), f"{label}: memory outside the results was written")
        return out

    def require(self, condition: bool, miss: str) -> None:
        if not condition:
            self.misses.append(miss)

    def refuses(self, what: str, words: Sequence[str], inputs: Inputs, out: torch.Tensor | None = None) -> None:
        """The call must fail before any launch, with each of `words` in its message."""
        self.checks += 1
        launches = len(self.launches)
        try:
            self.kernel(*inputs, out=out)
            self.misses.append(f"{what} was accepted")
        except (TypeError, ValueError) as error:
            named = set(words) <= set(re.findall(r"\w+", str(error)))
            self.require(named, f"the error for {what} does not name {' and '.join(words)}: {error}")
            self.require(len(self.launches) == launches, f"{what} got as far as a launch")

    def _allocate(self, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self.poisoned(size, dtype)

    def _guards_are_whole(self) -> bool:
        """Poisons the results again, after which all of their memory must be poison."""
        guarded, self._guarded = self._guarded, []
        for _, tensor in guarded:
            tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16).fill_(-1)
        return all(bool((memory == POISON).all()) for memory, _ in guarded)

    def _spy_on(self, launch: Callable[..., None]) -> Callable[..., None]:
        def spy(*arguments: object) -> None:
            self.launches.append([tensor.data_ptr() for tensor in arguments if isinstance(tensor, torch.Tensor)])
            launch(*arguments)

        return spy
