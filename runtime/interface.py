"""What a module says that its kernel computes and takes."""

import ast
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic

from fmhagen.runtime import arithmetic, format_1
from fmhagen.runtime.hardware import ARCHITECTURES, ELEMENTS, FP8

ROLES = ("input", "output", "scratch")
Direction = Literal["forward", "backward"]

Sizes = Mapping[str, int]
"""The extent of each named dimension in one call."""


def _one_of(table: Collection[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"should be one of {', '.join(table)}")
        return name

    return check


Arch = Annotated[str, pydantic.AfterValidator(_one_of(ARCHITECTURES))]
DType = Annotated[str, pydantic.AfterValidator(_one_of(ELEMENTS))]
Dim = pydantic.PositiveInt | Annotated[str, pydantic.Field(pattern=r"^[a-z_]+( \+ 1| \* [a-z_]+)?$")]


class Record(pydantic.BaseModel):
    """A frozen value that was read from a file. An unknown field could change its meaning, so it is refused."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Mask(Record):
    """How far a query sees to each side of its diagonal. None is unbounded."""

    left: int | None = None
    right: int | None = None
    align: Literal["bottom_right", "top_left"] = "bottom_right"

    @property
    def open_side(self) -> int | None:
        """How far the keys that any query sees go beyond the queries. The other side ends with the sequence."""
        return self.left if self.align == "bottom_right" else self.right


class Argument(NamedTuple):
    """One tensor of a kernel. codegen/model/arguments.py says what the fields mean."""

    role: Literal["input", "output", "scratch"]
    dtype: DType
    dims: Annotated[tuple[Dim, ...], pydantic.Field(min_length=1, max_length=4)]  # entry.c takes four
    access: Literal["tma", "rows", "whole"]
    group: str | None = None

    @property
    def packed(self) -> bool:
        """Whether its sequences lie end to end. The caller leaves out the batch dimension, and the kernel gets a 1."""
        return self.dims[:1] == (1,)

    @property
    def caller_dims(self) -> tuple[int | str, ...]:
        return self.dims[self.packed :]

    def key(self, name: str) -> str:
        return member_key(self.group, member_of(name)) if self.group else name

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        """As the caller has it."""
        return tuple(_extent(dim, sizes) for dim in self.caller_dims)

    def sizes(self, shape: tuple[int, ...]) -> dict[str, int]:
        """What a tensor of this shape says of the named dimensions."""
        named = ((dim, size) for dim, size in zip(self.caller_dims, shape, strict=True) if isinstance(dim, str))
        return {dim.removesuffix(" + 1"): size - 1 if dim.endswith(" + 1") else size for dim, size in named}


def _extent(dim: int | str, sizes: Sizes) -> int:
    if isinstance(dim, int):
        return dim
    if dim.endswith(" + 1"):
        return sizes[dim.removesuffix(" + 1")] + 1
    return sizes[dim] if dim in sizes else math.prod(sizes[name] for name in dim.split(" * "))


def member_key(group: str, member: object) -> str:
    """The key of a tensor that a caller passes in a dict."""
    return f"{group}[{str(member)!r}]"


def member_of(name: str) -> str:
    """What a caller's dict knows a grouped argument by."""
    return name.partition("_")[2]


def members_of(group: str, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(ast.literal_eval(key[len(group) + 1 : -1]) for key in keys if key.startswith(f"{group}["))


class Interface(Record):
    """What a kernel computes, and the tensors that it takes, in order."""

    arch: Arch
    dtype: DType
    head_dim_qk: int
    head_dim_v: int
    tile_q: int
    tile_kv: int
    mask: Mask
    where: str | None = None
    rotary: Literal["interleaved", "halves"] | None = None
    softcap: float | None = None
    score: str | None = None
    function: Literal["exp", "sigmoid", "relu"] = "exp"
    offset: float | None = None  # subtracted from every logit, in place of the row's maximum
    page: int | None = None  # a cache's page size must be a multiple
    direction: Direction = "forward"
    deterministic: bool = False  # of a backward module. One that is not always so takes a scalar that asks for it
    planned: bool = False  # whether it divides its work on the GPU. It then takes num_splits, which is 0 if not given
    sizes: dict[str, str] = pydantic.Field(default_factory=dict)  # the formulas of scratch dimensions, in order
    arguments: dict[str, Argument]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _declare_format_1(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "tensors" not in fields or "arguments" in fields:
            return fields
        try:
            arguments = format_1.declarations(fields)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"its tensors cannot be declared, because of {error}") from None
        return {name: value for name, value in fields.items() if name != "tensors"} | {"arguments": arguments}

    @pydantic.model_validator(mode="after")
    def _is_attention(self) -> Self:
        roles = [argument.role for argument in self.arguments.values()]
        first = "out" if self.direction == "forward" else "d_q"
        if self.inputs[:2] != ("q", "k") or self.outputs[:1] != (first,) or roles != sorted(roles, key=ROLES.index):
            raise ValueError(
                f"its arguments should be q, k and other inputs, {first} and other outputs, and then scratch"
            )
        if self.direction == "backward" and not {f"d_{name}" for name in self.inputs}.issuperset(self.outputs):
            raise ValueError("each of its outputs should be d_NAME, the gradient of an input")
        self.formulas()
        return self

    def formulas(self) -> dict[str, arithmetic.Formula]:
        """Those of `sizes`, in order."""
        dims = (dim for name in self.inputs for dim in self.arguments[name].dims if isinstance(dim, str))
        known, formulas = frozenset(dim.removesuffix(" + 1") for dim in dims) | {"sm_count", "num_splits"}, {}
        known |= {"splits"} if self.host_splits else set()
        for name, text in self.sizes.items():
            formulas[name] = arithmetic.formula(text, known)
            known |= {name}
        return formulas

    def with_scratch(self, sizes: Sizes, sm_count: int, num_splits: int = 0) -> Sizes:
        """The inputs' `sizes`, and those that follow from them."""
        sizes = {**sizes, "sm_count": sm_count, "num_splits": num_splits}
        for name, formula in self.formulas().items():
            sizes[name] = formula(sizes)
        return sizes

    def is_backward_of(self, forward: "Interface") -> bool:
        meaning = {"arch", "dtype", "head_dim_qk", "head_dim_v", "mask", "where", "softcap", "score", "function"}
        meaning |= {"offset"} if self.pointwise else set()  # a softmax is the same whatever it subtracts
        own_inputs = set(self.inputs) - {"v", "out", "lse", "d_out", "d_lse"}
        same = self.model_dump(include=meaning) == forward.model_dump(include=meaning)
        return same and own_inputs == set(forward.inputs) - {"v"} and (self.pointwise or bool(forward.statistics))

    @property
    def scalars(self) -> tuple[str, ...]:
        """What the kernel takes after its tensors."""
        takes_mode = self.direction == "backward" and not self.deterministic
        return ("scale", "sm_count", *["deterministic"] * takes_mode, *["num_splits"] * self.planned)

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name, argument in self.arguments.items() if argument.role == "input")

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name, argument in self.arguments.items() if argument.role == "output")

    @functools.cached_property
    def keys(self) -> dict[str, str]:
        """Each argument as its caller writes it, which is how a call's tensors are keyed."""
        return {name: argument.key(name) for name, argument in self.arguments.items()}

    @functools.cached_property
    def gradients(self) -> dict[str, str]:
        """For each output of a backward module, the key of the input whose gradient it is."""
        return {name: self.keys[name.removeprefix("d_")] for name in self.outputs if self.direction == "backward"}

    @functools.cached_property
    def dims(self) -> frozenset[int | str]:
        return frozenset(dim for argument in self.arguments.values() for dim in argument.dims)

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(self.arguments)

    @property
    def statistics(self) -> tuple[str, ...]:
        """The outputs that hold one number for each query row."""
        return self.outputs[1:]

    @property
    def normalized(self) -> bool:
        return "row_sum" not in self.arguments

    @property
    def pointwise(self) -> bool:
        """Whether a weight depends on its own logit alone. There is then no LSE, and a backward takes only d_out."""
        return self.function != "exp"

    @property
    def kv_dtype(self) -> str | None:
        """The FP8 type of k and v, if they have one. `dtype` is then that of the output."""
        return dtype if (dtype := self.arguments["k"].dtype) in FP8 else None

    @property
    def q_dtype(self) -> str | None:
        return dtype if (dtype := self.arguments["q"].dtype) in FP8 else None

    @property
    def v_is_k(self) -> bool:
        return "v" not in self.arguments

    @property
    def varlen(self) -> bool:
        return self.arguments["q"].packed

    @property
    def cache(self) -> Literal["dense", "padded", "paged", "pooled"]:
        if "slots" in self.dims:
            return "pooled"
        return "paged" if "pages" in self.dims else "padded" if "seqlens_k" in self.arguments else "dense"

    @property
    def drops(self) -> bool:
        return "dropout" in self.arguments

    @property
    def appends(self) -> bool:
        """Whether it writes in k and v."""
        return "k_new" in self.arguments

    @property
    def decode(self) -> bool:
        return self.direction == "forward" and "splits" in self.arguments

    @property
    def host_splits(self) -> bool:
        """Whether the runtime chooses how many splits there are."""
        return self.decode and not self.planned

    @functools.cached_property
    def patterned(self) -> bool:
        """Whether a condition or an `attn_mask` narrows the band."""
        return self.where is not None or "attn_mask" in self.arguments
