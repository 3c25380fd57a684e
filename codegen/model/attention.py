"""What a kernel computes, and the rules by which it is read from a spec."""

from dataclasses import dataclass, replace

from ..spec import conditions, expressions
from ..spec.errors import Fix, Refusal
from ..spec.schema import FP8, Append, Arch, DType, Function, Mask, Spec
from .allocator import round_up
from .formulas import read_score, read_where
from .hardware import ELEMENTS, FP8_ELEMENTS, Element
from .rules import choose, refuse_if_set

PAGE_ROWS = (16, 32, 64, 1)
ROTARY_COLUMNS = 16  # are rotated at least
THIN_ROWS = 16
FP8_COLUMNS = 16  # a row is copied 16 bytes at a time


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What a kernel computes, as opposed to how."""

    arch: Arch
    dtype: DType
    head_dim_qk: int
    head_dim_v: int
    mask: Mask
    where: conditions.Operation | None
    v_is_k: bool
    normalize: bool
    lse: bool
    sink: bool
    softcap: float | None
    score: expressions.Expression | None
    parameters: tuple[str, ...]
    varlen: bool
    cache: str
    page: int | None  # rows of one copy from a paged cache
    decode: bool
    order: str
    bias_gradient: bool = False
    function: Function = "exp"
    offset: float | None = None  # in place of the running maximum
    constants: tuple[str, ...] = ()
    dropout: bool = False
    append: Append | None = None
    kv_dtype: FP8 | None = None
    q_dtype: FP8 | None = None
    thin: bool = False  # whether a tile has THIN_ROWS, which takes a family of its own

    @property
    def has_maximum(self) -> bool:
        """Whether a row keeps a running maximum, which O must follow."""
        return self.offset is None

    @property
    def pointwise(self) -> bool:
        """Whether a weight depends on its own logit alone, so that a row has no sum and no LSE."""
        return self.function != "exp"

    @property
    def planned(self) -> bool:
        return self.order == "planned"

    @property
    def splits_keys(self) -> bool:
        """Whether a sequence's keys may be split among CTAs. A tile's rows are then a group's heads, token by token."""
        return self.decode or self.planned

    @property
    def element(self) -> Element:
        return ELEMENTS[self.dtype]

    @property
    def kv_element(self) -> Element:
        """As K and V are stored."""
        return FP8_ELEMENTS[self.kv_dtype] if self.kv_dtype else self.element

    @property
    def q_element(self) -> Element:
        return FP8_ELEMENTS[self.q_dtype] if self.q_dtype else self.element

    @property
    def masked(self) -> bool:
        return self.mask.left is not None or self.mask.right is not None

    @property
    def biased(self) -> bool:
        return self.mask.tensor not in (None, "bool")

    @property
    def listed(self) -> bool:
        """Whether the band is narrowed by a pattern, so that small kernels must first list the tiles to visit."""
        return self.where is not None or self.mask.tensor is not None

    @property
    def looks_up(self) -> bool:
        """Whether a step must read memory to know which of its keys are seen."""
        return self.listed or self.mask.indices

    @property
    def where_leaves(self) -> tuple[str | conditions.Label, ...]:
        return tuple(dict.fromkeys(conditions.leaves(self.where))) if self.where else ()

    @property
    def has_diagonal(self) -> bool:
        """Whether it matters which key a query is in line with."""
        places = (leaf if isinstance(leaf, str) else leaf.at for leaf in self.where_leaves)
        return self.masked or "q_pos" in self.score_names or "q_pos" in places

    @property
    def mask_has_far_edge(self) -> bool:
        """Whether the last steps of a tile need the mask, as the first do."""
        return self.mask.left is not None

    @property
    def has_unseen_keys(self) -> bool:
        """Whether a sequence can have keys that none of its rows sees: at the end away from the mask's corner."""
        edge = self.mask.left if self.mask.align == "bottom_right" else self.mask.right
        return edge is not None and not self.mask.indices

    @property
    def triangular(self) -> bool:
        """Whether later Q tiles see more keys, as under most patterns, so that their order decides the balance."""
        return self.mask.left is None and (self.mask.right is not None or self.listed) and not self.splits_keys

    @property
    def ranks_tiles(self) -> bool:
        """Whether the order of a dense batch's tiles goes by the lengths of their lists."""
        return self.listed and self.triangular and not self.varlen

    @property
    def adjusts_scores(self) -> bool:
        return self.softcap is not None or self.score is not None

    @property
    def score_names(self) -> frozenset[str]:
        return frozenset(() if self.score is None else expressions.names(self.score))

    @property
    def ragged_keys(self) -> bool:
        """Whether sequences have key counts of their own, so that rows past the last key may hold anything."""
        return self.varlen or self.cache != "dense"

    @property
    def packed_keys(self) -> bool:
        """Whether the sequences' keys lie end to end, as their queries do."""
        return self.varlen and self.cache == "dense"

    @property
    def pooled(self) -> bool:
        """Whether a sequence's keys may be in any slot of the cache, and start at any row."""
        return self.cache == "pooled"

    @property
    def tiled_output(self) -> bool:
        """Whether a tile of O is a box of a 16-bit tensor, which TMA can store."""
        return self.normalize and not (self.splits_keys or self.varlen)

    @property
    def widest_head(self) -> int:
        return max(self.head_dim_qk, self.head_dim_v)

    @property
    def padded_qk(self) -> int:
        """Columns of a Q or K tile in SMEM. TMA fills those past the head with zeros."""
        return round_up(self.head_dim_qk, self.element.swizzle_columns)

    @property
    def depth_qk(self) -> int:
        """Columns that Q K' covers."""
        return round_up(self.head_dim_qk, self.element.mma_depth)

    @property
    def depth_q(self) -> int:
        """`depth_qk` as Q is stored: in FP8, each of these columns is a pair."""
        return round_up(self.head_dim_qk * self.q_element.bytes // self.element.bytes, self.element.mma_depth)

    @property
    def padded_q(self) -> int:
        return round_up(self.depth_q, self.element.swizzle_columns)

    @property
    def padded_v(self) -> int:
        return round_up(self.head_dim_v, self.element.swizzle_columns)


def read_attention(spec: Spec) -> Attention:
    dims, mask, softmax = spec.head_dim, spec.mask, spec.softmax
    if spec.operands.v == "k" and dims.v > dims.qk:
        raise Refusal(("operands", "v"), f"V cannot be K: it has {dims.v} columns and K has {dims.qk}")
    score, where = read_score(spec), read_where(spec)
    _check_mask_tensors(spec, score)
    _check_dropout(spec)
    _check_cache(spec)
    _check_fp8(spec)
    offset = _read_offset(spec)
    if spec.cache != "paged":
        refuse_if_set(("tiler", "page"), spec.tiler.page, "the cache is not paged")
    if not softmax.normalize and softmax.lse is not None:
        raise Refusal(
            ("softmax", "lse"),
            "`softmax.lse` has no effect with `normalize: false`, which returns row_max and row_sum",
            fixes=[Fix(("softmax",), {"lse": None})],
        )
    attention = Attention(
        arch=spec.arch,
        dtype=spec.dtype,
        head_dim_qk=dims.qk,
        head_dim_v=dims.v,
        mask=mask,
        where=where,
        v_is_k=spec.operands.v == "k",
        normalize=softmax.normalize,
        lse=softmax.normalize and softmax.lse is not False and softmax.function == "exp",
        sink=softmax.sink,
        softcap=softmax.softcap,
        score=score,
        parameters=softmax.parameters,
        varlen=spec.batch == "varlen",
        cache=spec.cache,
        page=_read_page(spec),
        decode=spec.decode or mask.indices,  # a query's keys are its own, so only its heads can share a tile
        order=_read_order(spec),
        function=softmax.function,
        offset=offset,
        constants=softmax.constants,
        dropout=softmax.dropout,
        append=spec.append,
        kv_dtype=spec.kv_dtype,
        q_dtype=spec.q_dtype,
        thin=_read_thin(spec),
    )
    if "align" in mask.model_fields_set and not attention.has_diagonal:
        message = "`mask.align` has no effect without `left`, `right`, or a score or a condition with q_pos"
        raise Refusal(("mask", "align"), message)
    return attention


def read_differentiated(spec: Spec) -> Attention:
    """What the backward differentiates. It is the same however the forward splits its keys, or finds V, or ends."""
    attention = read_attention(spec)
    if attention.page or attention.pooled or attention.append:
        cause = "a cache that is appended to" if attention.append else f"a {attention.cache} cache"
        raise Refusal(("backward",), f"{cause} has no gradient", fixes=[Fix((), {"backward": None})])
    if attention.kv_dtype:
        raise Refusal(("backward",), "there is no gradient through FP8", fixes=[Fix((), {"backward": None})])
    if spec.softmax.lse is False:
        fixes = [Fix(("softmax",), {"lse": None}), Fix((), {"backward": None})]
        raise Refusal(("backward",), "`backward` needs the LSE, which `softmax.lse: false` leaves out", fixes=fixes)
    bias = bool(spec.backward and spec.backward.bias)
    if bias and not attention.biased:
        refuse_if_set(("backward", "bias"), bias, "`mask.tensor` names no bias")
    if attention.pointwise and attention.mask.indices:
        message = f"with `mask.indices`, only a softmax has a backward, and not `function: {attention.function}`"
        raise Refusal(("backward",), message, fixes=[Fix((), {"backward": None})])
    plain = replace(attention, decode=False, order="static", v_is_k=False, bias_gradient=bias)
    return plain if plain.pointwise else replace(plain, normalize=True, lse=True, offset=None)


def _read_offset(spec: Spec) -> float | None:
    softmax = spec.softmax
    if softmax.function == "exp" and softmax.offset is None:
        return None
    cause = "`softmax.offset`" if softmax.function == "exp" else f"`function: {softmax.function}`"
    refuse_if_set(("softmax", "rescale_threshold"), softmax.rescale_threshold, f"with {cause}, O is never rescaled")
    if softmax.function != "exp":
        normalize = softmax.normalize if "normalize" in softmax.model_fields_set else None
        for name, given in (("normalize", normalize), ("lse", softmax.lse), ("sink", softmax.sink or None)):
            refuse_if_set(("softmax", name), given, f"with {cause}, a row has no sum of weights")
    return softmax.offset or 0.0


def _check_mask_tensors(spec: Spec, score: expressions.Expression | None) -> None:
    mask = spec.mask
    choose(("mask", "tensor"), mask.tensor, ["bool", spec.dtype, "fp32"], f"with {spec.dtype} queries")
    if mask.tensor and spec.batch == "varlen":
        raise Refusal(("mask", "tensor"), "an `attn_mask` needs a dense batch: for a ragged one, use `mask.where`")
    if not mask.indices:
        return
    for name in ("where", "tensor"):
        if getattr(mask, name) is not None:
            raise Refusal(("mask", name), f"`mask.{name}` cannot narrow `indices`: write -1 for a key that is not seen")
    if score is not None and "k_pos" in expressions.names(score):
        raise Refusal(("softmax", "score"), "with `mask.indices`, a score cannot use k_pos")
    refuse_if_set(("decode",), spec.decode or None, "`mask.indices` packs heads and splits keys by itself")
    refuse_if_set(("tiler", "page"), spec.tiler.page, "`mask.indices` reads pages of any size, row by row")
    choose(("schedule", "order"), spec.schedule.order, ["static", "dynamic"], "with `mask.indices`")


def _check_dropout(spec: Spec) -> None:
    if spec.softmax.dropout and (spec.mask.indices or spec.softmax.function != "exp"):
        cause = "`mask.indices`" if spec.mask.indices else f"`function: {spec.softmax.function}`"
        raise Refusal(("softmax", "dropout"), f"there is no dropout with {cause}")


def _check_cache(spec: Spec) -> None:
    if spec.cache == "pooled" and (spec.mask.where is not None or spec.mask.tensor or spec.mask.indices):
        raise Refusal(("cache",), "a pooled cache takes no `mask.where`, `mask.tensor` or `mask.indices`")
    if spec.append and (spec.cache == "dense" or spec.batch == "varlen"):
        raise Refusal(("append",), "`append` needs a dense batch, and a padded, paged or pooled cache")
    if spec.append and spec.append.rotary and spec.head_dim.qk < ROTARY_COLUMNS:
        raise Refusal(("append", "rotary"), f"a rotary embedding needs a head of {ROTARY_COLUMNS} columns or more")


def _check_fp8(spec: Spec) -> None:
    if spec.q_dtype and spec.kv_dtype != spec.q_dtype:
        message = f"`q_dtype: {spec.q_dtype}` needs `kv_dtype: {spec.q_dtype}`"
        raise Refusal(("q_dtype",), message, fixes=[Fix((), {"kv_dtype": spec.q_dtype}), Fix((), {"q_dtype": None})])
    if not spec.kv_dtype:
        return
    if uneven := [columns for columns in (spec.head_dim.qk, spec.head_dim.v) if columns % FP8_COLUMNS]:
        raise Refusal(("head_dim",), f"in FP8 a head's columns must be a multiple of {FP8_COLUMNS}, not {uneven[0]}")
    if spec.append:
        raise Refusal(("append",), "`append` cannot write an FP8 cache")
    if spec.softmax.function != "exp":
        raise Refusal(("softmax", "function"), f"FP8 needs a softmax, and not `function: {spec.softmax.function}`")


def too_much_for_thin(spec: Spec) -> str | None:
    """Why Hopper's tile of THIN_ROWS cannot serve a spec."""
    mask, softmax, operands = spec.mask, spec.softmax, spec.operands
    causes = {
        "needs `kv_dtype`": not spec.kv_dtype,
        "needs `decode: true` or a planned order": not spec.decode and spec.schedule.order != "planned",
        "takes no `mask.where`, `mask.tensor` or `mask.indices`": mask.where is not None or mask.tensor or mask.indices,
        "takes no `softmax.dropout` or `softmax.offset`": softmax.dropout or softmax.offset is not None,
        "has Q and P in registers": {operands.q, operands.p} - {None, "rmem"},
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _read_thin(spec: Spec) -> bool:
    by_default = spec.decode and not (spec.tiler.q or too_much_for_thin(spec))
    return spec.arch == "sm_90a" and (by_default or spec.tiler.q == THIN_ROWS)


def _read_page(spec: Spec) -> int | None:
    if spec.cache != "paged":
        return None
    return 1 if spec.mask.indices else choose(("tiler", "page"), spec.tiler.page, PAGE_ROWS, "rows")[0]


def _read_order(spec: Spec) -> str:
    key, order = ("schedule", "order"), spec.schedule.order
    if order == "planned" and spec.decode:
        message = "`decode` has no effect: a planned order packs heads and splits keys by itself"
        raise Refusal(("decode",), message, fixes=[Fix((), {"decode": None})])
    if spec.batch == "varlen":
        choose(key, order, ["planned", "static"], "with a ragged batch")
    return order
