"""The spec as users write it. Shapes and types are checked here; whether a kernel can be made of it, in `plan`."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ModelWrapValidatorHandler, PrivateAttr
from pydantic import field_validator, model_validator

Arch = Literal["sm_100a", "sm_90a"]
DType = Literal["bf16", "fp16"]
Align = Literal["bottom_right", "top_left"]


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = BeforeValidator(_no_bool)
Size = Annotated[int, Number, Field(ge=1, le=4096)]
Offset = Annotated[int, Number, Field(ge=0, le=4096)]
Distance = Annotated[int, Number, Field(ge=0, le=1 << 30)]  # so that positions stay within 32 bits
ParameterName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,23}$")]


class Section(BaseModel):
    """A mapping in a spec. A key left at None is the planner's to choose."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class HeadDim(Section):
    qk: Size
    v: Size


class Mask(Section):
    """A row sees the keys from `left` before its diagonal to `right` after it. None is unbounded."""

    left: Distance | None = None
    right: Distance | None = None
    align: Align = "bottom_right"


class Tiler(Section):
    q: Size | None = None
    kv: Size | None = None
    v: Size | None = None
    page: Size | None = None


class Operands(Section):
    """Where the MMAs read Q and P from; `v: k` makes V the leading columns of K."""

    q: Literal["smem", "rmem"] | None = None
    p: Literal["smem", "rmem", "tmem"] | None = None
    v: Literal["k"] | None = None


class TmemRegion(Section):
    at: Offset | None = None
    stages: Size | None = None
    reuses: Literal["s", "p", "o"] | None = None


class Tmem(Section):
    s: TmemRegion | None = None
    p: TmemRegion | None = None
    o: TmemRegion | None = None
    _order: tuple[str, ...] = PrivateAttr(())

    @model_validator(mode="wrap")
    @classmethod
    def _remember_order(cls, value: object, handler: ModelWrapValidatorHandler[Self]) -> Self:
        tmem = handler(value)
        if isinstance(value, dict):
            tmem._order = tuple(value)
        return tmem

    @property
    def regions(self) -> dict[str, TmemRegion]:
        """The regions that the spec names, in its order."""
        return {name: getattr(self, name) or TmemRegion() for name in self._order}


class SmemRing(Section):
    stages: Size | None = None


class Smem(Section):
    """`kv` is one ring of slots that K and V tiles take in turn."""

    kv: SmemRing = SmemRing()


class Softmax(Section):
    normalize: bool = True
    lse: bool | None = None
    rescale_threshold: Annotated[float, Number, Field(ge=0, le=8)] | None = None
    polynomial_exp2: Annotated[float, Number, Field(ge=0, le=1)] | None = None
    sink: bool = False
    softcap: Annotated[float, Number, Field(ge=1e-3, le=1e3)] | None = None
    score: str | None = None
    parameters: Annotated[tuple[ParameterName, ...], Field(max_length=4)] = ()


class Schedule(Section):
    cluster: Size | None = None


class Spec(Section):
    arch: Arch
    dtype: DType
    head_dim: HeadDim
    mask: Mask = Mask()
    batch: Literal["dense", "varlen"] = "dense"
    cache: Literal["dense", "padded", "paged"] = "dense"
    decode: bool = False
    tiler: Tiler = Tiler()
    operands: Operands = Operands()
    tmem: Tmem = Tmem()
    smem: Smem = Smem()
    softmax: Softmax = Softmax()
    schedule: Schedule = Schedule()
    x: dict[str, object] = {}

    @field_validator("head_dim", mode="before")
    @classmethod
    def _one_head_dim(cls, value: object) -> object:
        return value if isinstance(value, dict | HeadDim) else {"qk": value, "v": value}

    @field_validator("mask", mode="before")
    @classmethod
    def _named_mask(cls, value: object) -> object:
        if isinstance(value, dict | Mask):
            return value
        if value not in ("none", "causal"):
            raise ValueError("should be 'none', 'causal' or a mapping with left, right and align")
        return {"right": 0} if value == "causal" else {}
