"""The names that every family's templates write: of tensors, and of the classes in `device/` that a program uses."""

from collections.abc import Iterable
from typing import NamedTuple

from ..model.arguments import Argument, Part
from ..model.attention import Attention
from ..model.plan import Plan
from ..spec import expressions
from ..spec.derivatives import derivative
from ..spec.expressions import Apply, Expression

_TENSOR_NAMES = {"out": "mO", "lse": "mLSE"}


class Variable(NamedTuple):
    """Prints as a parameter or a field. `value` makes it on the host."""

    name: str
    kind: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.kind}"


class Variables(list[Variable]):
    """Prints as a list of parameters."""

    @property
    def names(self) -> str:
        return ", ".join(variable.name for variable in self)

    def __str__(self) -> str:
        return ", ".join(map(str, self))


def cute_name(tensor: str) -> str:
    if tensor.startswith("d_"):
        return f"md{cute_name(tensor[2:])[1:]}"
    if tensor.startswith(("parameter_", "constant_", "label_")):  # users' names may differ only in their underscores
        return f"m{tensor.capitalize()}"
    return _TENSOR_NAMES.get(tensor, "m" + tensor.title().replace("_", ""))


def tensors(arguments: Iterable[Argument], part: Part | None = None) -> Variables:
    """All of them, or those that one part of the module is handed. Results list their outputs first."""
    chosen = [argument for argument in arguments if part is None or part in argument.parts]
    if part == "results":
        chosen.sort(key=lambda argument: argument.role != "output")
    return Variables(Variable(cute_name(argument.name), "cute.Tensor") for argument in chosen)


def q_loader(plan: Plan, rows: object, name: str = "q", tensor: str = "mQ") -> Variable:
    a = plan.attention
    tensor = f"as_pairs({tensor})" if a.q_dtype else tensor
    if a.planned:
        return Variable(name, "HeadGatherer", f"HeadGatherer({tensor}, work.seq.rows_per_token)")
    if a.decode:
        return Variable(name, "GroupLoader", f"group_loader({tensor}, work.seq.rows_per_token)")
    if a.varlen:
        return _span_loader(plan, name, tensor, rows)
    return Variable(name, "TileLoader", f"tile_loader({tensor}, {rows})")


def kv_loader(plan: Plan, name: str, tensor: str, rows: str = "TILE_KV", page_rows: str = "PAGE_ROWS") -> Variable:
    """`page_rows` must divide `rows`."""
    tensor = f"as_pairs({tensor})" if plan.attention.kv_dtype else tensor
    if plan.attention.mask.indices and plan.attention.page:
        pages = f"key_gatherer({tensor}, mPageTable)"
        return Variable(name, "ChosenPageGatherer", f"ChosenPageGatherer({tensor}, mIndices, {pages})")
    if plan.attention.mask.indices:
        return Variable(name, "ChosenGatherer", f"ChosenGatherer({tensor}, mIndices)")
    if plan.attention.page == 1:
        return Variable(name, "KeyGatherer", f"key_gatherer({tensor}, mPageTable)")
    if plan.attention.page:
        kind, make = ("CacheLoader", "cache_loader") if plan.gathers else ("PageLoader", "page_loader")
        return Variable(name, kind, f"{make}({tensor}, {page_rows}, mPageTable)")
    if plan.attention.ragged_keys:
        return _span_loader(plan, name, tensor, rows)
    if plan.attention.has_unseen_keys:
        tensor = f"rows_between({tensor}, *work.{seen_keys(plan.attention)})"
    if plan.cluster > plan.cta_group:
        return Variable(name, "PairLoader", f"pair_loader({tensor}, {rows})")
    return Variable(name, "TileLoader", f"tile_loader({tensor}, {rows})")


def _span_loader(plan: Plan, name: str, tensor: str, rows: object) -> Variable:
    kind, make = ("RaggedLoader", "ragged_loader") if plan.gathers else ("SpanLoader", "span_loader")
    return Variable(name, kind, f"{make}({tensor}, {rows})")


def with_maps(loaders: Variables) -> Variables:
    """Those that have a tensor map."""
    return Variables(loader for loader in loaders if loader.kind.endswith("Loader"))


class Division(NamedTuple):
    """How `Work` is made, and how it takes a place in its order apart."""

    order: Variable
    head: str  # what the order counts
    flat: str  # the name of that count, before the batch is divided out
    divisors: list[str]
    longest_sequence: str  # the fields of the sequence that fills the tensors
    own_sequence: str  # those of one whose lengths have been read
    sequence: str  # where a tile gets its own
    lengths: list[str]  # the fields in which sequences differ


def division(plan: Plan) -> Division:
    a = plan.attention
    head = "kv_head" if a.decode else "head"
    starts = [*["q_start"] * a.varlen, *["k_start"] * a.packed_keys, *["k_start", "slot"] * a.pooled]
    longest = ["seqlen_q", "seqlen_k", *("Int32(mK.shape[0])" if name == "slot" else "Int32(0)" for name in starts)]
    own = ["seqlen_q" if a.varlen else "self.seq.seqlen_q", "seqlen_k", *starts]
    padded_group = "parts_of(group, TILE_Q) * TILE_Q" if a.mask.indices else "(group + 7) & ~7"
    rows_per_token = "group" if a.planned else padded_group
    return Division(
        order=_order(plan),
        head=head,
        flat=head if a.varlen else "batch_head",
        divisors=[*["splits"] * a.decode, *[f"{head}s"] * (not a.varlen)],
        longest_sequence=", ".join([*longest, *[f"cute.FastDivmodDivisorV2({rows_per_token})"] * a.splits_keys]),
        own_sequence=", ".join([*own, *["self.seq.rows_per_token"] * a.splits_keys]),
        sequence="self.sequence(batch)" if a.ragged_keys else "self.seq",
        lengths=[*["seqlen_q"] * (a.varlen or a.planned), *["seqlen_k"] * (a.ragged_keys or a.splits_keys), *starts],
    )


def tile_fields(plan: Plan) -> list[str]:
    always = ["first_row", "head", "kv_head", "batch", "last_kv", "steps"]
    a = plan.attention
    others = {"split": a.decode, "partial": a.planned, "v_slice": plan.v_slices > 1, "teams": plan.deals_teams}
    return [*always, *(name for name, present in (others | {"listed": a.listed}).items() if present)]


def first_key(a: Attention, step: str = "step") -> str:
    return f"work.first_key(tile, {step})" if a.listed else f"tile.first_key({step})"


def pattern(a: Attention, arguments: Iterable[Argument]) -> str:
    """How the host makes it."""
    names = ", ".join(_names(arguments, "pattern"))
    return f"Pattern({names.replace('mAttnMask', 'as_bytes(mAttnMask)') if a.mask.tensor == 'bool' else names})"


def mask(a: Attention) -> str:
    if a.mask.left is None:
        return "FullMask" if a.mask.right is None else "CausalMask"
    return "LeftMask" if a.mask.right is None else "WindowMask"


def seen_keys(a: Attention) -> str:
    return f"seq.mask().seen_from_{a.mask.align}()"


def scaling(a: Attention, arguments: Iterable[Argument]) -> Variable:
    """What roles turn products into logits with."""
    fields = ", ".join(["Float32(scale)", *_names(arguments, "logits")])
    if a.adjusts_scores:
        return Variable("logits", "Logits", f"Logits({fields})")
    if a.kv_dtype:
        return Variable("scales", "Scales", f"Scales({fields})")
    return Variable("scale", "Scale", "split_scale(Float32(scale))")


def tile_scaling(a: Attention) -> Variable:
    """The same within a tile, where `Scales` has given a `Scale`."""
    return Variable("logits", "Logits") if a.adjusts_scores else Variable("scale", "Scale")


def row_scale(a: Attention) -> str:
    """In a method of `Scales` or `Logits`."""
    of_k, of_q = "scale_at(self.mKScale, tile.kv_head)", "scale_at(self.mQScale, work.place(tile, row).head)"
    return " * ".join(["self.scale", *[of_k] * bool(a.kv_dtype), *[of_q] * bool(a.q_dtype)])


def late_scale(a: Attention) -> str:
    """What is left for the exponential's FMA."""
    if a.score is not None:
        return "1.0"
    return "scale.late" if a.softcap is None else "SOFTCAP * LOG2_E"


def inverse_late(a: Attention) -> str:
    """What a bias in base 2 is multiplied by, so that it can be added before that FMA."""
    if a.score is not None:
        return "1.0"
    return "cute.arch.rcp_approx(scale.late)" if a.softcap is None else "LN_2 / SOFTCAP"


def declaration(argument: Argument) -> str:
    """The argument's row of INTERFACE."""
    dims = [f'"{dim}"' if isinstance(dim, str) else str(dim) for dim in argument.dims]
    shape = f"({dims[0]},)" if len(dims) == 1 else f"({', '.join(dims)})"
    group = f', "{argument.group}"' if argument.group else ""
    return f'"{argument.name}": ("{argument.role}", "{argument.dtype}", {shape}, "{argument.access}"{group})'


def score_code(expression: Expression) -> str:
    return expressions.source(_lowered(expression), function="score_{}", number="splat({})")


def slope_code(expression: Expression, name: str) -> str:
    return score_code(derivative(expression, name))


def _order(plan: Plan) -> Variable:
    a = plan.attention
    heads = ("kv_heads * splits" if a.decode else "heads") + " * V_SLICES" * (plan.v_slices > 1)
    workers = "cutlass.max(cute.math.floordiv(Int32(sm_count), CLUSTER), 1)" if plan.cluster > 1 else "sm_count"
    if a.varlen:
        kind = "RaggedFoldedOrder" if a.triangular else "RaggedOrder"
        return Variable("order", kind, f"{kind}(Int32({workers}), job_table(mOrder, {heads}, {workers}))")
    kind, make = ("FoldedOrder", "folded_order") if a.triangular else ("EvenOrder", "even_order")
    kind, make = ("RankedOrder", "ranked_order") if a.ranks_tiles else (kind, make)
    abreast = ", choose(pattern.mAttnMask.shape[1] == 1, 4, 1)" * (a.ranks_tiles and a.biased)
    return Variable("order", kind, f"{make}(seq.q_tiles(), batches * {heads}, {workers}{abreast})")


def _names(arguments: Iterable[Argument], part: Part) -> list[str]:
    return [variable.name for variable in tensors(arguments, part)]


def _lowered(expression: Expression) -> Expression:
    """Division would call a slow routine. A prefix keeps users' parameters from hiding any name of the module."""
    if isinstance(expression, Apply):
        arguments = tuple(map(_lowered, expression.arguments))
        if expression.operation == "/":
            return Apply("*", (arguments[0], Apply("reciprocal", arguments[1:])))
        return Apply(expression.operation, arguments)
    is_parameter = isinstance(expression, str) and expression not in expressions.VARIABLES
    return f"head_{expression}" if is_parameter else expression
