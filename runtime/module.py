"""A generated module as the runtime sees it: text, and an interface that is read without running any of it."""

import ast
import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import pydantic

from fmhagen.runtime.errors import KernelError

Arch = Literal["sm_90a", "sm_100a"]
TensorName = Literal["q", "k", "v", "out", "lse", "row_max", "row_sum"]


class Record(pydantic.BaseModel):
    """A frozen value that was read from a file. An unknown field could change its meaning, so it is refused."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Mask(Record):
    """How far a query sees to each side of its diagonal. None is unbounded."""

    left: int | None = None
    right: int | None = None
    align: Literal["bottom_right", "top_left"] = "bottom_right"


class Interface(Record):
    """What a kernel computes, and the tensors that it takes, in order."""

    arch: Arch
    dtype: Literal["bf16", "fp16"]
    head_dim_qk: int
    head_dim_v: int
    tile_q: int
    tile_kv: int
    mask: Mask
    tensors: tuple[TensorName, ...]

    # Every call of a kernel asks for these.
    @cached_property
    def normalized(self) -> bool:
        return "row_sum" not in self.tensors

    @cached_property
    def v_is_k(self) -> bool:
        return "v" not in self.tensors

    @cached_property
    def statistics(self) -> tuple[TensorName, ...]:
        """The outputs that hold one number for each query row."""
        return self.tensors[self.tensors.index("out") + 1 :]


@dataclass(frozen=True)
class Module:
    name: str
    text: str
    interface: Interface

    @classmethod
    def parse(cls, name: str, text: str) -> Self:
        try:
            return cls(name, text, Interface.model_validate(_read_interface(text)))
        except pydantic.ValidationError as error:
            raise KernelError(f"{name} has an INTERFACE that this fmhagen cannot run: {first_fault(error)}") from None
        except (SyntaxError, TypeError, ValueError) as error:
            raise KernelError(f"{name} is not a module that `fmhagen build` wrote: {error}") from None

    @property
    def digest(self) -> str:
        """The module's identity. The header only names the spec, so a moved or renamed spec keeps its kernel."""
        return hashlib.sha256(re.sub(r"\A(#.*\n)*", "", self.text).encode()).hexdigest()


def file_stem(name: str) -> str:
    """A kernel's name, cut down to what is safe in a file's name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:64]


def first_fault(error: pydantic.ValidationError) -> str:
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))


def _read_interface(text: str) -> object:
    constants = {
        target.id: statement.value
        for statement in ast.parse(text).body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }

    class Inline(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return constants.get(node.id, node)

    if "INTERFACE" not in constants:
        raise ValueError("it has no INTERFACE")
    return ast.literal_eval(Inline().visit(constants["INTERFACE"]))
