"""The bench on which one case tries one kernel: inputs, guarded outputs, and a record of what went wrong."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.partial import Partial, merge
from fmhagen.verify.inputs import Arguments, Inputs, keywords, lay_out
from fmhagen.verify.judge import Expected

GUARD_BYTES = 2**16
# All ones is a NaN in every float type, and not the NaN that arithmetic produces.
POISON = 0xFF

View = Callable[[torch.Tensor], torch.Tensor]


class Trial:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = replace(kernel, launch=self._spy_on(kernel.launch), allocator=lambda _: self._allocate)
        self.interface = kernel.interface
        self.device = next(iter(kernel.sm_counts))
        self.out_dtype = DTYPES[self.interface.arguments["out"].dtype]
        self.operands = ("q", "k") if self.interface.v_is_k else ("q", "k", "v")
        self.split_counts = (1, 2) if self.interface.decode else (None,)  # each way in which rows can leave
        self.misses: list[str] = []
        self.checks = 0
        self.worst_error = 0.0
        self.launches: list[list[int]] = []  # the addresses of the tensors of each
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._guarded: list[tuple[torch.Tensor, torch.Tensor]] = []

    def size(self, native: int, emulated: int) -> int:
        return emulated if self.kernel.emulated else native

    def inputs(self, seq_q: int, seq_k: int, batch: int = 1, heads: tuple[int, int] = (2, 2)) -> Inputs:
        return self.ragged([seq_q] * batch, [seq_k] * batch, heads)

    def ragged(self, rows: Sequence[int], keys: Sequence[int], heads: tuple[int, int] = (2, 2)) -> Inputs:
        return Inputs.random(self.interface, self._generator, rows, keys, heads)

    def lay_out(self, inputs: Inputs, view: View | None = None, **options: Any) -> Arguments:
        """The kernel's arguments, with each operand put through `view`, which must keep its values."""
        arguments = lay_out(inputs, self.interface, **options)
        return arguments | {name: view(arguments[name]) for name in self.operands} if view else arguments

    def out_shape(self, arguments: Arguments) -> tuple[int, ...]:
        return (*arguments["q"].shape[:3], self.interface.head_dim_v)

    def poisoned(self, shape: Sequence[int], dtype: torch.dtype, view: View = lambda tensor: tensor) -> torch.Tensor:
        """A view of NaN-filled memory. The next check fails if anything around the view was written."""
        size = math.prod(shape) * dtype.itemsize
        memory = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=self.device)
        tensor = view(memory[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape))
        self._guarded.append((memory, tensor))
        return tensor

    def with_margins(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Poisoned memory, with room for a tile that overshoots in any dimension."""
        batch, seq, heads, dim = shape
        rows = max(self.interface.tile_q, self.interface.tile_kv)
        return self.poisoned(
            (batch + 1, seq + rows, heads + 1, dim + 64), dtype, lambda t: t[:batch, :seq, :heads, :dim]
        )

    def among_nan(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.with_margins(tensor.shape, tensor.dtype).copy_(tensor)

    def call(self, arguments: Arguments, ctas: int | None = None, **options: Any) -> tuple[torch.Tensor, ...]:
        """Every tensor that the kernel returns, with a batch dimension even if it is packed."""
        kernel = self.kernel.limited_to(ctas) if ctas else self.kernel
        passed = keywords(arguments, self.interface)
        result = kernel(**passed, **options, return_lse="lse" in self.interface.tensors)
        tensors = result if isinstance(result, tuple) else (result,)
        self.require(passed.get("out", tensors[0]) is tensors[0], "the result is not the tensor passed as out")
        return tuple(tensor.unsqueeze(0) for tensor in tensors) if self.interface.varlen else tuple(tensors)

    def check(self, inputs: Inputs, note: str = "", arguments: Arguments | None = None, **options: Any) -> torch.Tensor:
        """Run the kernel, judge the result, and return the normalized output."""
        if self.interface.decode and options.get("num_splits") is None:
            self._check_split(inputs, note, arguments, options)
        settings = [f"{name} {value}" for name, value in options.items() if value is not None]
        label = ", ".join(filter(None, [str(inputs), note, *settings]))
        result = self.call(arguments or self.lay_out(inputs), **options)
        return self.judge(inputs, self.normalized([result], label), label, options.get("scale"))

    def normalized(self, results: Sequence[Sequence[torch.Tensor]], label: str) -> Sequence[torch.Tensor]:
        """The output and any LSE, from one call of any kernel or from several that return Partials."""
        if self.interface.normalized:
            return results[0]
        parts = [Partial(*result) for result in results]
        agree = all(torch.equal(part.row_sum == 0, part.row_max.isneginf()) for part in parts)
        self.require(agree, f"{label}: row_max is not -inf exactly where row_sum is 0")
        return merge(parts)

    def judge(
        self, inputs: Inputs, result: Sequence[torch.Tensor], label: str, scale: float | None = None
    ) -> torch.Tensor:
        expected = Expected.of(inputs, self.interface, scale)
        out = result[0].clone()
        if out.shape != expected.out.shape:
            self.misses.append(f"{label}: out has shape {tuple(out.shape)}, not {tuple(expected.out.shape)}")
        else:
            self.worst_error = max(self.worst_error, expected.relative_error(out))
            self.misses += [f"{label}: {miss}" for miss in expected.misses(*result)]
        self.check_guards(label)
        return out

    def check_guards(self, label: str) -> None:
        """Poisons the results again, after which all of their memory must be poison."""
        self.checks += 1
        guarded, self._guarded = self._guarded, []
        for _, tensor in guarded:
            tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16).fill_(-1)
        whole = all(bool((memory == POISON).all()) for memory, _ in guarded)
        self.require(whole, f"{label}: memory outside the results was written")

    def require(self, condition: bool, miss: str) -> None:
        if not condition:
            self.misses.append(miss)

    def refuses(self, what: str, words: Sequence[str], passed: Mapping[str, Any]) -> None:
        """The call must fail before any launch, with each of `words` in its message."""
        self.checks += 1
        launches = len(self.launches)
        try:
            self.kernel(**passed)
            self.misses.append(f"{what} was accepted")
        except (TypeError, ValueError) as error:
            named = set(words) <= set(re.findall(r"\w+", str(error)))
            self.require(named, f"the error for {what} does not name {' and '.join(words)}: {error}")
            self.require(len(self.launches) == launches, f"{what} got as far as a launch")

    def _check_split(self, inputs: Inputs, note: str, arguments: Arguments | None, options: dict[str, Any]) -> None:
        """Rows leave another way when the keys are split, which by default a small case's are not."""
        held, self._guarded = self._guarded, []  # the case's own tensors must last, and the next check guards them
        self.check(inputs, note, arguments, **options | {"num_splits": 2})
        self._guarded = held
        if arguments and "out" in arguments:
            arguments["out"].fill_(math.nan)

    def _allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.poisoned(shape, dtype).as_strided(shape, strides)

    def _spy_on(self, launch: Callable[..., None]) -> Callable[..., None]:
        def spy(*arguments: object) -> None:
            self.launches.append([tensor.data_ptr() for tensor in arguments if isinstance(tensor, torch.Tensor)])
            launch(*arguments)

        return spy
