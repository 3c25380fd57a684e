"""A generated module as the runtime sees it: text, and an interface that is read without running any of it."""

import ast
import hashlib
import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import pydantic

from fmhagen.runtime.errors import KernelError

Arch = Literal["sm_90a", "sm_100a"]
PARAMETER = "parameter_"  # how the name of a score's per-head parameter starts
_INPUTS = rf"q|k|v|sinks|{PARAMETER}\w+|cu_seqlens_q|cu_seqlens_k|seqlens_k|page_table"
_OUTPUTS = "out|lse|row_max|row_sum|order|splits"
TensorName = Annotated[str, pydantic.Field(pattern=f"^({_INPUTS}|{_OUTPUTS})$")]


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
    softcap: float | None = None
    score: str | None = None
    page: int | None = None  # a cache's page size must be a multiple
    tensors: tuple[TensorName, ...]

    @pydantic.field_validator("tensors")
    @classmethod
    def _is_attention(cls, tensors: tuple[str, ...]) -> tuple[str, ...]:
        if not {"q", "k", "out"} <= set(tensors):
            raise ValueError("should have q, k and out")
        return tensors

    @property
    def normalized(self) -> bool:
        return "row_sum" not in self.tensors

    @property
    def v_is_k(self) -> bool:
        return "v" not in self.tensors

    @property
    def varlen(self) -> bool:
        return "cu_seqlens_q" in self.tensors

    @property
    def cache(self) -> Literal["dense", "padded", "paged"]:
        return "paged" if "page_table" in self.tensors else "padded" if "seqlens_k" in self.tensors else "dense"

    @property
    def decode(self) -> bool:
        return "splits" in self.tensors

    @property
    def split_width(self) -> int:
        """A row of `splits` holds O, its maximum and its sum, in whole 32-byte sectors."""
        return self.head_dim_v + 8

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.tensors[: self.tensors.index("out")]

    @property
    def per_head(self) -> tuple[str, ...]:
        """The inputs that hold one number for each query head."""
        return tuple(name for name in self.tensors if name == "sinks" or name.startswith(PARAMETER))

    @property
    def packed(self) -> tuple[str, ...]:
        """The operands whose sequences lie end to end. Users leave out the batch dimension, and the kernel gets a 1."""
        return (*("q", "out") * self.varlen, *("k", "v") * ("cu_seqlens_k" in self.tensors))

    @property
    def statistics(self) -> tuple[str, ...]:
        """The outputs that hold one number for each query row."""
        return tuple(name for name in self.tensors if name in ("lse", "row_max", "row_sum"))


@dataclass(frozen=True)
class Origin:
    """What a module was made from, as two digests."""

    spec: str
    generator: str


@dataclass(frozen=True)
class Module:
    name: str
    text: str
    interface: Interface
    origin: Origin | None = None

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
        return digest_of(self.text)


def digest_of(text: str) -> str:
    """A module's identity. The header only names the spec, so a moved or renamed spec keeps its kernel."""
    return hashlib.sha256(re.sub(r"\A(#.*\n)*", "", text).encode()).hexdigest()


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
