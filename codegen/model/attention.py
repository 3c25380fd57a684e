"""What a kernel computes, and the rules by which it is read from a spec."""

import keyword
from dataclasses import dataclass, replace

from ..spec import expressions
from ..spec.errors import Fix, Refusal
from ..spec.schema import Arch, DType, Mask, Spec
from .allocator import round_up
from .hardware import ELEMENTS, Element
from .rules import choose, refuse_if_set

PAGE_ROWS = (16, 32, 64, 1)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What a kernel computes, as opposed to how."""

    arch: Arch
    dtype: DType
    head_dim_qk: int
    head_dim_v: int
    mask: Mask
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
    def masked(self) -> bool:
        return self.mask.left is not None or self.mask.right is not None

    @property
    def mask_has_far_edge(self) -> bool:
        """Whether the last steps of a tile need the mask, as the first do."""
        return self.mask.left is not None

    @property
    def has_unseen_keys(self) -> bool:
        """Whether a sequence can have keys that none of its rows sees: at the end away from the mask's corner."""
        return (self.mask.left if self.mask.align == "bottom_right" else self.mask.right) is not None

    @property
    def triangular(self) -> bool:
        """Whether later Q tiles see ever more keys, so that the order of tiles decides the balance."""
        return self.mask.left is None and self.mask.right is not None and not self.splits_keys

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
    def tiled_output(self) -> bool:
        """Whether a tile of O is a box of a 16-bit tensor, which TMA can store."""
        return self.normalize and not (self.splits_keys or self.varlen)

    @property
    def padded_qk(self) -> int:
        """Columns of a Q or K tile in SMEM. TMA fills those past the head with zeros."""
        return round_up(self.head_dim_qk, self.element.swizzle_columns)

    @property
    def depth_qk(self) -> int:
        """Columns that Q K' covers."""
        return round_up(self.head_dim_qk, self.element.mma_depth)

    @property
    def padded_v(self) -> int:
        return round_up(self.head_dim_v, self.element.swizzle_columns)


def read_attention(spec: Spec) -> Attention:
    dims, mask, softmax = spec.head_dim, spec.mask, spec.softmax
    if spec.operands.v == "k" and dims.v > dims.qk:
        raise Refusal(("operands", "v"), f"V cannot be K: it has {dims.v} columns and K has {dims.qk}")
    score = _read_score(spec)
    has_diagonal = (mask.left, mask.right) != (None, None) or (
        score is not None and "q_pos" in expressions.names(score)
    )
    if "align" in mask.model_fields_set and not has_diagonal:
        raise Refusal(("mask", "align"), "`mask.align` has no effect without `left`, `right` or a score with q_pos")
    if spec.cache != "paged":
        refuse_if_set(("tiler", "page"), spec.tiler.page, "the cache is not paged")
    if not softmax.normalize and softmax.lse is not None:
        raise Refusal(
            ("softmax", "lse"),
            "`softmax.lse` has no effect with `normalize: false`, which returns row_max and row_sum",
            fixes=[Fix(("softmax",), {"lse": None})],
        )
    return Attention(
        arch=spec.arch,
        dtype=spec.dtype,
        head_dim_qk=dims.qk,
        head_dim_v=dims.v,
        mask=mask,
        v_is_k=spec.operands.v == "k",
        normalize=softmax.normalize,
        lse=softmax.normalize and softmax.lse is not False,
        sink=softmax.sink,
        softcap=softmax.softcap,
        score=score,
        parameters=softmax.parameters,
        varlen=spec.batch == "varlen",
        cache=spec.cache,
        page=choose(("tiler", "page"), spec.tiler.page, PAGE_ROWS, "rows")[0] if spec.cache == "paged" else None,
        decode=spec.decode,
        order=_read_order(spec),
    )


def read_differentiated(spec: Spec) -> Attention:
    """What the backward differentiates. It is the same however the forward splits its keys, or finds V, or ends."""
    attention = read_attention(spec)
    if attention.page:
        raise Refusal(("backward",), "a paged cache has no gradient", fixes=[Fix((), {"backward": None})])
    if spec.softmax.lse is False:
        fixes = [Fix(("softmax",), {"lse": None}), Fix((), {"backward": None})]
        raise Refusal(("backward",), "`backward` needs the LSE, which `softmax.lse: false` leaves out", fixes=fixes)
    return replace(attention, decode=False, order="static", v_is_k=False, normalize=True, lse=True)


def _read_order(spec: Spec) -> str:
    key, order = ("schedule", "order"), spec.schedule.order
    if order == "planned" and spec.decode:
        message = "`decode` has no effect: a planned order packs heads and splits keys by itself"
        raise Refusal(("decode",), message, fixes=[Fix((), {"decode": None})])
    if spec.batch == "varlen":
        choose(key, order, ["planned", "static"], "with a ragged batch")
    return order


def _read_score(spec: Spec) -> expressions.Expression | None:
    text, parameters = spec.softmax.score, spec.softmax.parameters
    for index, name in enumerate(parameters):
        if name in (*expressions.VARIABLES, *expressions.FUNCTIONS, *parameters[:index]) or keyword.iskeyword(name):
            raise Refusal(("softmax", "parameters", str(index)), f"the name `{name}` is taken", offset=0)
    try:
        score = None if text is None else expressions.parse(text, parameters)
    except expressions.ScoreError as error:
        raise Refusal(("softmax", "score"), error.message, label=error.label, offset=error.offset) from None
    used = set(() if score is None else expressions.names(score))
    for index, name in enumerate(parameters):
        if name not in used:
            raise Refusal(("softmax", "parameters", str(index)), f"`softmax.score` does not use `{name}`", offset=0)
    if score is not None and "score" not in used:
        raise Refusal(("softmax", "score"), "`softmax.score` must use `score`, the scaled product of query and key")
    if score == "score":
        refuse_if_set(("softmax", "score"), text, "it leaves the score as it is")
    return score
