"""What a spec compiles to, in one direction."""

from dataclasses import dataclass
from typing import Literal

from .arguments import Argument
from .attention import Attention
from .plan import Kernel, Plan

Direction = Literal["forward", "backward"]


@dataclass(frozen=True)
class Program:
    """One module: the tensors that its FmhaKernel takes, and the kernels that it launches, in order."""

    attention: Attention
    direction: Direction
    family: str
    arguments: tuple[Argument, ...]
    kernels: tuple[Kernel, ...]

    @property
    def plans(self) -> tuple[Plan, ...]:
        return tuple(kernel for kernel in self.kernels if isinstance(kernel, Plan))

    @property
    def sizes(self) -> tuple[tuple[str, str], ...]:
        return tuple(dict.fromkeys(size for kernel in self.kernels for size in kernel.sizes))

    @property
    def main(self) -> Plan:
        """The kernel that the spec's tiles and memory keys describe."""
        return self.plans[0]
