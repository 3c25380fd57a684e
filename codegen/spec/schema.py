"""The spec as users write it. Shapes and types are checked here; whether a kernel can be made of it, in `plan`.

The descriptions are an editor's hover text and the reference in docs/spec.md.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    TypeAdapter,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

Arch = Literal["sm_100a", "sm_103a", "sm_90a"]
Card = Literal["B200", "B300", "H100", "H200"]  # those that editors offer
DType = Literal["bf16", "fp16"]
FP8 = Literal["e4m3", "e5m2"]
Align = Literal["bottom_right", "top_left"]
Function = Literal["exp", "sigmoid", "relu"]

# Without case, `_` and `-`.
_SPELLINGS = {
    "sm_100a": ("sm100", "sm100a", "b100", "b200", "gb200"),
    "sm_103a": ("sm103", "sm103a", "b300", "gb300"),
    "sm_90a": ("sm90", "sm90a", "h20", "h100", "h200", "h800", "gh200"),
    "bf16": ("bfloat16", "torch.bfloat16"),
    "fp16": ("float16", "torch.float16", "f16", "half", "torch.half"),
    "e4m3": ("fp8", "fp8e4m3", "float8e4m3fn", "torch.float8e4m3fn"),
    "e5m2": ("fp8e5m2", "float8e5m2", "torch.float8e5m2"),
    "fp32": ("float32", "torch.float32", "f32", "float", "torch.float"),
    "bool": ("boolean", "torch.bool"),
    "bottom_right": ("bottomright",),
    "top_left": ("topleft",),
}
_WORDS = {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings}


def word_of(value: object) -> object:
    """In its usual spelling."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    return _WORDS.get(word.replace("_", "").replace("-", ""), word)


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticKnownError("float_type")
    return value


Word = BeforeValidator(word_of)
Number = BeforeValidator(_no_bool)
Size = Annotated[int, Field(ge=1, le=4096), Number]
Columns = Annotated[int, Field(ge=8, le=4096, multiple_of=8), Number]  # TMA's strides are multiples of 16 bytes
Offset = Annotated[int, Field(ge=0, le=4096), Number]
FARTHEST = 1 << 30  # so that positions stay within 32 bits
Distance = Annotated[int, Field(ge=0, le=FARTHEST), Number]
ParameterName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,23}$")]


def key(default: object, description: str) -> Any:
    """A key of a spec. `...` makes it required."""
    return Field(default, description=description)


class Section(BaseModel):
    """A mapping in a spec. A key left at None is the planner's to choose."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _may_be_empty(cls, value: object) -> object:
        """YAML reads a section whose lines are all commented out as null."""
        return {} if value is None else value


class HeadDim(Section):
    qk: Columns = key(..., "Columns of a query and of a key.")
    v: Columns = key(..., "Columns of a value and of the output.")


class Mask(Section):
    left: Distance | None = key(None, "Keys that a row sees before its diagonal. Left out, it sees them all.")
    right: Distance | None = key(None, "Keys that a row sees after its diagonal. Left out, it sees them all.")
    align: Annotated[Align, Word] = key(
        "bottom_right",
        "Where the diagonal lies when the lengths differ: `bottom_right` pairs the last query with the last key, and "
        "`top_left` the first with the first.",
    )
    where: str | None = key(
        None,
        "A row sees only the keys for which this holds: a condition over `q_pos`, `k_pos`, `head` and the labels. "
        "Packed documents are `doc[q_pos] == doc[k_pos]`.",
    )
    labels: Annotated[tuple[ParameterName, ...], Field(max_length=4)] = key(
        (), "Names in `where` that stand for one int32 at each key position. The call takes them as `labels`."
    )
    tensor: Annotated[Literal["bool", "bf16", "fp16", "fp32"], Word] | None = key(
        None,
        "The call takes `attn_mask`, of this type. A `bool` one is true where a key is seen. One in `dtype` or `fp32` "
        "is a bias, which is added to the logits.",
    )
    indices: bool = key(False, "The call takes `indices`, which lists the keys that each query sees.")


class Tiler(Section):
    q: Size | None = key(None, "Query rows that a CTA works on at a time. On Hopper, 16 is for few rows and FP8 keys.")
    kv: Size | None = key(None, "Keys of one step.")
    v: Size | None = key(None, "Blackwell: columns of V for one pass over the keys. A wider V takes several.")
    page: Size | None = key(
        None, "Rows of one copy from a paged cache, whose page size must be a multiple. 1 fits any."
    )


class Operands(Section):
    q: Annotated[Literal["smem", "rmem", "tmem"], Word] | None = key(
        None, "Where Q K' reads Q: `smem`, `rmem` on Hopper, or `tmem` on Blackwell."
    )
    p: Annotated[Literal["smem", "rmem", "tmem"], Word] | None = key(
        None, "Where P V reads P: `rmem` or `smem` on Hopper, `tmem` or `smem` on Blackwell."
    )
    v: Annotated[Literal["k"], Word] | None = key(
        None, "`k` makes V the leading columns of K, as in MLA. One load then serves both products, if it can."
    )


class TmemRegion(Section):
    at: Offset | None = key(None, "Its first column. Left out, the lowest that is free.")
    stages: Size | None = key(None, "How many copies of it take turns.")
    reuses: Annotated[Literal["s", "p", "o", "dp", "sums"], Word] | None = key(
        None, "The region whose columns it overwrites. In the forward only `p` can reuse, and only `s`."
    )


class Regions(Section):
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


class Tmem(Regions):
    s: TmemRegion | None = key(None, "The scores: `tiler.kv` columns a stage, or half as many with 64 rows.")
    p: TmemRegion | None = key(None, "The 16-bit weights: half of `tiler.kv` columns a stage.")
    o: TmemRegion | None = key(None, "The output: V's columns rounded up to 64, or half as many with 64 rows.")
    q: TmemRegion | None = key(None, "With `operands: {q: tmem}`, the queries: half of their columns.")


class SmemRing(Section):
    stages: Size | None = key(None, "Slots of the ring. More of them let the loads run further ahead.")


class Smem(Section):
    kv: SmemRing = key(SmemRing(), "One ring of slots that K and V tiles take in turn.")


class Softmax(Section):
    function: Annotated[Function, Word] = key(
        "exp", "What makes a weight of a logit. The weights of `sigmoid` and `relu` are not divided by their sum."
    )
    offset: Annotated[float, Field(ge=-1000, le=1000), Number] | None = key(
        None,
        "Subtracted from every logit, in place of the row's running maximum. With `exp` it is a fixed maximum, which "
        "each row's largest logit must be near. With `sigmoid` and `relu` it is 0 if left out.",
    )
    normalize: bool = key(True, "`false` returns O undivided, in fp32, with row maxima and sums for `fmhagen.merge`.")
    lse: bool | None = key(None, "`false` leaves out the log-sum-exp of each row, which is otherwise written.")
    rescale_threshold: Annotated[float, Field(ge=0, le=32), Number] | None = key(
        None,
        "O is rescaled only when scores outgrow the row's maximum by 2 to this power, on average over a thread's on "
        "sm_90a up to head_dim 256. 0 keeps the maximum exact. Left out, it is the most that `dtype` allows, 32 in "
        "bf16 and 8 in fp16, or 0 with `normalize: false`.",
    )
    polynomial_exp2: Annotated[float, Field(ge=0, le=1), Number] | None = key(
        None, "Blackwell: the share of exponentials computed by a polynomial, to relieve the exp2 unit; in sixteenths."
    )
    sink: bool = key(False, "Gives each query head one more logit, with a value of 0. The call takes `sinks`.")
    softcap: Annotated[float, Field(ge=1e-3, le=1e3), Number] | None = key(
        None, "Replaces each scaled score by `softcap * tanh(score / softcap)`."
    )
    score: str | None = key(
        None,
        "The logit, as arithmetic over `score`, `q_pos`, `k_pos`, `head` and the parameters. ALiBi is "
        "`score - slope * abs(q_pos - k_pos)`.",
    )
    parameters: Annotated[tuple[ParameterName, ...], Field(max_length=4)] = key(
        (), "Names in `score` that stand for one number for each query head. The call takes them as `parameters`."
    )
    constants: Annotated[tuple[ParameterName, ...], Field(max_length=4)] = key(
        (),
        "Names in `score` that stand for one number for each sequence and query head, with no gradient. The call "
        "takes them as `constants`.",
    )
    dropout: bool = key(False, "Drops weights at random, and scales up the rest. The call takes `dropout_p`.")


class Schedule(Section):
    cluster: Size | None = key(None, "CTAs that share each load of K and V: 1, or on Hopper also 2.")
    cta_group: Size | None = key(
        None, "Blackwell: CTAs that work on one MMA, 1 or 2. Of a pair, each has its own rows and half of K and V."
    )
    order: Annotated[Literal["static", "dynamic", "planned"], Word] = key(
        "static",
        "`static` deals the tiles in advance. `dynamic` deals them as CTAs come free, and `planned` also "
        "packs grouped heads and splits long sequences, going by the lengths on the GPU. Both add scratch arguments.",
    )


class Append(Section):
    rotary: Annotated[Literal["interleaved", "halves"], Word] | None = key(
        None,
        "Rotates the new keys and the queries, in pairs of neighbouring columns or of one from each half. The call "
        "takes `rotary_cos` and `rotary_sin`.",
    )


class BackwardTiler(Section):
    q: Size | None = key(None, "Query rows of one step.")
    kv: Size | None = key(None, "Keys whose scores a CTA holds at a time.")


class BackwardTmem(Regions):
    s: TmemRegion | None = key(None, "The scores. Above head_dim 128 they can reuse `sums`.")
    dp: TmemRegion | None = key(None, "The weights' gradient. Above head_dim 128 it can reuse `sums`.")
    p: TmemRegion | None = key(None, "Up to head_dim 128: the 16-bit weights, which can reuse `s`.")
    dq: TmemRegion | None = key(None, "Up to head_dim 128: a step's dQ, which can reuse `dp`. With `indices`: dQ.")
    dk: TmemRegion | None = key(None, "Up to head_dim 128: dK of a key tile.")
    dv: TmemRegion | None = key(None, "Up to head_dim 128: dV of a key tile.")
    sums: TmemRegion | None = key(None, "Above head_dim 128, or with `indices`: a slice of any gradient.")


class Backward(Section):
    deterministic: bool | None = key(
        None,
        "`true` gives the same bits from run to run, whatever the call asks for. Above head_dim 128 it always does. "
        "With `mask.indices` it cannot.",
    )
    bias: bool = key(False, "Gives the gradient of a bias too. It takes memory for every score of every head.")
    tiler: BackwardTiler = key(BackwardTiler(), "The sizes of its tiles.")
    stages: Size | None = key(None, "Slots of the ring that its steps are loaded into.")
    tmem: BackwardTmem = key(BackwardTmem(), "Blackwell: its regions of tensor memory, packed as the forward's are.")


def _section_or_not(value: object) -> object:
    if isinstance(value, dict | Section | None):
        return value or {}
    return {} if TypeAdapter(bool).validate_python(value) else None


class Spec(Section):
    """A fused-attention kernel. The planner chooses the tiles, operands and stages that the spec leaves out."""

    arch: Annotated[Arch, BeforeValidator(word_of, json_schema_input_type=Literal[Arch, Card])] = key(
        ..., "The GPU, or a card's name. `sm_90a` is Hopper, and `sm_100a` (B200) and `sm_103a` (B300) are Blackwell."
    )
    dtype: Annotated[DType, Word] = key(..., "The type of the output, and of Q, K and V unless they are FP8.")
    kv_dtype: Annotated[FP8, Word] | None = key(
        None, "K and V are stored in this FP8 type. The call may take `k_scale` and `v_scale`."
    )
    q_dtype: Annotated[Literal["e4m3"], Word] | None = key(
        None, "Q is FP8 too, for the FP8 tensor cores. The call may take `q_scale`."
    )
    head_dim: HeadDim = key(..., "Columns of a head, a multiple of 8: one number, or `{qk: 192, v: 128}`.")
    mask: Mask = key(Mask(), "The keys that a row sees: `none`, `causal` (which is `{right: 0}`), or a section.")
    batch: Annotated[Literal["dense", "varlen"], Word] = key(
        "dense", "`varlen` packs sequences of any lengths end to end. The call takes `cu_seqlens_q`."
    )
    cache: Annotated[Literal["dense", "padded", "paged", "pooled"], Word] = key(
        "dense",
        "How K and V are stored. `padded` takes `seqlens_k`. `paged` takes `page_table` too, and `pooled` takes "
        "`cache_slots` and `cache_starts`.",
    )
    append: Append | None = key(
        None, "`true`, or a section, first writes `k_new` and `v_new` into the cache, from row `seqlens_k` on."
    )
    decode: bool = key(
        False, "For a few queries and many keys: packs grouped heads into the Q tile, and splits the keys among CTAs."
    )
    tiler: Tiler = key(Tiler(), "The sizes of the tiles.")
    operands: Operands = key(Operands(), "Where the MMAs read their operands.")
    tmem: Tmem = key(Tmem(), "Blackwell: the regions of tensor memory, packed in the order given unless pinned.")
    smem: Smem = key(Smem(), "The buffers in shared memory.")
    softmax: Softmax = key(Softmax(), "What becomes of the scores, and what the kernel returns.")
    schedule: Schedule = key(Schedule(), "How tiles are dealt to CTAs.")
    backward: Backward | None = key(None, "`true`, or a section, adds a second module for the gradients.")

    _append_or_not = field_validator("append", mode="before", json_schema_input_type=bool | Append)(_section_or_not)
    _backward_or_not = field_validator("backward", mode="before", json_schema_input_type=bool | Backward)(
        _section_or_not
    )

    @field_validator("head_dim", mode="before", json_schema_input_type=Columns | HeadDim)
    @classmethod
    def _one_head_dim(cls, value: object) -> object:
        return value if isinstance(value, dict | HeadDim) else {"qk": value, "v": value}

    @field_validator("mask", mode="before", json_schema_input_type=Literal["none", "causal"] | Mask)
    @classmethod
    def _named_mask(cls, value: object) -> object:
        if isinstance(value, dict | Mask | None):
            return value
        if word_of(value) not in ("none", "causal"):
            raise PydanticKnownError("literal_error", {"expected": "'none', 'causal' or a mapping"})
        return {"right": 0} if word_of(value) == "causal" else {}


def spelt_out(section: tuple[str, ...], value: object) -> dict[str, object] | None:
    """The keys that a section's short form, such as `mask: causal`, stands for. Raises ValueError if it is none."""
    forms: dict[tuple[str, ...], Any] = {
        ("append",): _section_or_not,
        ("backward",): _section_or_not,
        ("head_dim",): Spec._one_head_dim,
        ("mask",): Spec._named_mask,
    }
    return forms[section](value) if section in forms else None
