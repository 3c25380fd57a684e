"""The bench on which one case tries one kernel: inputs, guarded outputs, and a record of what went wrong."""

import contextlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from fmhagen.runtime.call.kernel import Loaded
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Interface
from fmhagen.verify.inputs import Arguments, Inputs, lay_out
from fmhagen.verify.random_masks import RandomMasks
from fmhagen.verify.visibility import chooses_keys

GUARD_BYTES = 2**16
# All ones is a NaN in every float type, and not the NaN that arithmetic produces.
POISON = 0xFF
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size

View = Callable[[torch.Tensor], torch.Tensor]
AnyKernel = TypeVar("AnyKernel", bound=Loaded)


class Trial(ABC):
    """What both directions share. A case that needs no more than this serves both."""

    def __init__(self, kernel: Loaded, interface: Interface) -> None:
        if kernel.emulated and chooses_keys(interface):  # each token is a tile, and emulated ones are slow
            interface = interface.model_copy(update={"tile_q": 16})
        self.interface = interface  # of the attention that the cases state
        self.declared = kernel.interface
        self.emulated = kernel.emulated
        self.device = next(iter(kernel.sm_counts))
        self.out_dtype = DTYPES[self.interface.arguments["out"].dtype]
        self.operands = ("q", "k") if self.interface.v_is_k else ("q", "k", "v")
        self.repeats_bits = True  # whether the same call can be asked to give the same bits
        self.misses: list[str] = []
        self.checks = 0
        self.worst_error = 0.0
        self.launches: list[list[int]] = []  # the addresses of the tensors of each
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._guarded: list[tuple[torch.Tensor, torch.Tensor]] = []

    def size(self, native: int, emulated: int) -> int:
        return emulated if self.emulated else native

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self.device)

    def inputs(self, seq_q: int, seq_k: int, batch: int = 1, heads: tuple[int, int] = (2, 2)) -> Inputs:
        return self.ragged([seq_q] * batch, [seq_k] * batch, heads)

    def ragged(self, rows: Sequence[int], keys: Sequence[int], heads: tuple[int, int] = (2, 2)) -> Inputs:
        return Inputs.random(self.interface, self._generator, rows, keys, heads)

    def masks(self, inputs: Inputs) -> RandomMasks:
        """Draws further labels, masks and indices for the problem."""
        return RandomMasks(self.interface, self._generator, inputs.row_counts, inputs.key_counts, inputs.q.shape[2])

    def times(self, inputs: Inputs, operands: Iterable[str], factor: float) -> Inputs:
        """Multiplies each in place, or if it is FP8, which has little range, through its scale."""
        for name in operands:
            if (key := f"{name}_scale") in self.interface.arguments:
                inputs = inputs.having(**{key: factor * inputs.others.get(key, torch.ones(1, device=self.device))})
            else:
                getattr(inputs, name).mul_(factor)
        return inputs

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

    @abstractmethod
    def call(self, arguments: Arguments, ctas: int | None = None, **options: Any) -> tuple[torch.Tensor, ...]:
        """Every tensor that the kernel returns, with a batch dimension even if it is packed."""

    @abstractmethod
    def check(self, inputs: Inputs, note: str = "", arguments: Arguments | None = None, **options: Any) -> object:
        """Run the kernel and judge its results."""

    def graph_of(self, arguments: Arguments) -> Callable[[], tuple[torch.Tensor, ...]]:
        """What replays a CUDA graph of the call. It poisons the results too, and then runs the kernel."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(torch.cuda.Stream(self.device)):
            graph.capture_begin()
            try:
                results = self.call(arguments)
            finally:
                graph.capture_end()

        def replay() -> tuple[torch.Tensor, ...]:
            graph.replay()
            return results

        replay()  # until then, the guards are not set
        return replay

    def same(self, first: Sequence[torch.Tensor], again: Sequence[torch.Tensor]) -> bool:
        """Whether two calls agree: in every bit, or where sums are made in any order, within a rounding."""
        if self.repeats_bits:
            return all(map(torch.equal, first, again))
        step = torch.finfo(self.out_dtype).eps
        pairs = [(one.double(), other.double()) for one, other in zip(first, again, strict=True)]
        return all(bool((one - other).norm() <= step * one.norm()) for one, other in pairs)

    @staticmethod
    def label(inputs: Inputs, note: str, options: Mapping[str, Any]) -> str:
        settings = [f"{name} {value}" for name, value in options.items() if value is not None]
        return ", ".join(filter(None, [str(inputs), note, *settings]))

    @contextlib.contextmanager
    def keeping_inputs(self) -> Iterator[None]:
        """The case's own tensors outlast any checks inside, and the next check guards them."""
        held, self._guarded = self._guarded, []
        yield
        self._guarded = held

    def check_guards(self, label: str) -> None:
        self.checks += 1
        self.require(self.guards_hold(), f"{label}: memory outside the results was written")

    def guards_hold(self) -> bool:
        """Poisons the guarded tensors again, after which all of their memory must be poison."""
        guarded, self._guarded = self._guarded, []
        for _, tensor in guarded:
            tensor.view(_INTEGERS[tensor.itemsize]).fill_(-1)
        return not guarded or int(torch.stack([memory.amin() for memory, _ in guarded]).amin()) == POISON

    def close(self) -> None:
        """Other processes may be verifying on the same GPU, and need the memory."""
        self._guarded.clear()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def require(self, condition: bool, miss: str) -> None:
        if not condition:
            self.misses.append(miss)

    def refuses(self, what: str, words: Sequence[str], arguments: Arguments) -> None:
        """The call must fail before any launch, with each of `words` in its message."""
        self.checks += 1
        launches = len(self.launches)
        try:
            self.call(arguments)
            self.misses.append(f"{what} was accepted")
        except (TypeError, ValueError) as error:
            named = set(words) <= set(re.findall(r"\w+", str(error)))
            self.require(named, f"the error for {what} does not name {' and '.join(words)}: {error}")
            self.require(len(self.launches) == launches, f"{what} got as far as a launch")

    def _watched(self, kernel: AnyKernel) -> AnyKernel:
        return replace(kernel, launch=self._spy_on(kernel.launch), allocator=lambda _: self._allocate)

    def _allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.poisoned(shape, dtype).as_strided(shape, strides)

    def _spy_on(self, launch: Callable[..., None]) -> Callable[..., None]:
        def spy(*arguments: object) -> None:
            self.launches.append([tensor.data_ptr() for tensor in arguments if isinstance(tensor, torch.Tensor)])
            launch(*arguments)

        return spy
