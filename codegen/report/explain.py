"""A plan for people (`explain`, and each module's docstring) and for programs (`explain --json`)."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict

from ..families.backward.rules import BackwardPlan
from ..model.allocator import MemoryMap, Region
from ..model.attention import Attention
from ..model.plan import Plan
from ..model.program import Program
from ..model.warps import Role
from ..spec import expressions
from .estimate import estimate

_ORDERS = {
    "dynamic": "each CTA draws a tile as it comes free",
    "planned": "heads packed and keys split as the lengths need, and tiles drawn as CTAs come free",
}


def describe(program: Program) -> str:
    return "\n\n".join([title(program), *(section for plan in program.plans for section in _sections(plan))])


def _sections(plan: Plan) -> list[str]:
    choices = _backward_choices(plan) if isinstance(plan, BackwardPlan) else _forward_choices(plan)
    return [
        _table("Choices", [["tile", f"{plan.tile_q} queries x {plan.tile_kv} keys"], *choices]),
        _roles(plan),
        *([_channels(plan)] if plan.channels else []),
        *(_memory(plan, layout) for layout in plan.memories.values()),
    ]


def describe_step(plan: Plan) -> str:
    rows = [[unit, f"{cycles} cycles"] for unit, cycles in estimate(plan).cycles.items()]
    return _table(bound(plan), rows)


def bound(plan: Plan) -> str:
    step = estimate(plan)
    units, kind = " and ".join(step.bounds), "backward" if isinstance(plan, BackwardPlan) else "KV"
    return f"Estimate: a {kind} step is bound by {units}, at {step.share_of_peak:.0%} of the tensor cores' peak"


def as_json(plan: Plan) -> dict[str, object]:
    """A backward plan's has only what the forward's does not tell."""
    if isinstance(plan, BackwardPlan):
        tiler = {"q": plan.tile_q, "kv": plan.tile_kv}
        return {"tiler": tiler, "deterministic": plan.deterministic, **_resources_json(plan)}
    attention = plan.attention
    return {
        "arch": attention.arch,
        "dtype": attention.dtype,
        "kv_dtype": attention.kv_dtype,
        "q_dtype": attention.q_dtype,
        "head_dim": {"qk": attention.head_dim_qk, "v": attention.head_dim_v},
        "mask": attention.mask.model_dump(mode="json"),
        "batch": "varlen" if attention.varlen else "dense",
        "cache": attention.cache,
        "decode": attention.decode,
        "tiler": {"q": plan.tile_q, "kv": plan.tile_kv, "v": plan.tile_v, "page": attention.page},
        "operands": {"q": plan.q_source, "p": plan.p_source, "v": "k" if attention.v_is_k else None},
        "softmax": {
            "function": attention.function,
            "offset": attention.offset,
            "normalize": attention.normalize and not attention.pointwise,
            "lse": attention.lse,
            "rescale_threshold": plan.rescale_threshold if attention.has_maximum else None,
            "polynomial_exp2": plan.polynomial_exp2,
            "sink": attention.sink,
            "softcap": attention.softcap,
            "score": None if attention.score is None else expressions.source(attention.score),
            "parameters": list(attention.parameters),
        },
        "schedule": {"cluster": plan.cluster, "cta_group": plan.cta_group, "order": attention.order},
        **_resources_json(plan),
    }


def _resources_json(plan: Plan) -> dict[str, object]:
    step = estimate(plan)
    return {
        "roles": [asdict(role) for role in plan.roles],
        "channels": [
            {"name": c.name, "stages": c.stages, "from": c.producer.role.name, "to": plan.reader(c).name}
            for c in plan.channels
        ],
        "tmem": {
            "columns_used": plan.tmem.used if plan.tmem else 0,
            "columns_allocated": plan.tmem_allocated,
            "regions": _regions_json(plan.tmem) if plan.tmem else [],
        },
        "smem": {"bytes": plan.smem.used, "regions": _regions_json(plan.smem)},
        "estimate": {"cycles": step.cycles, "bounds": step.bounds, "share_of_peak": round(step.share_of_peak, 3)},
    }


def _regions_json(layout: MemoryMap) -> list[dict[str, object]]:
    return [asdict(region) | {"end": region.end} for region in layout.regions]


def title(program: Program) -> str:
    attention = program.attention
    qk, v = attention.head_dim_qk, attention.head_dim_v
    parts = [attention.dtype, f"head_dim {qk}" if qk == v else f"head_dim {qk}/{v}", _mask(attention)]
    features = {
        f"{'Q, ' if attention.q_dtype else ''}K and V in {attention.kv_dtype}": attention.kv_dtype,
        "a condition": attention.where is not None,
        "a bias" if attention.biased else "a mask tensor": attention.mask.tensor,
        "chosen keys": attention.mask.indices,
        "V read from K": attention.v_is_k,
        f"{attention.function} weights": attention.pointwise,
        f"offset {attention.offset}": attention.pointwise and attention.offset,
        f"a fixed maximum of {attention.offset}": not (attention.has_maximum or attention.pointwise),
        "sinks": attention.sink,
        f"softcap {attention.softcap}": attention.softcap,
        "a custom score": attention.score is not None,
        "dropout": attention.dropout,
        "a ragged batch": attention.varlen,
        f"a {attention.cache} cache": attention.cache != "dense",
        "appended keys": attention.append,
        "a rotary embedding": attention.append and attention.append.rotary,
        "unnormalized": not attention.normalize,
    }
    parts += [name for name, present in features.items() if present]
    kind = "decode" if attention.decode and not attention.mask.indices else program.direction
    return textwrap.fill(f"Attention {kind} for {attention.arch}: {', '.join(parts)}.", 116)


def _mask(attention: Attention) -> str:
    mask = attention.mask
    if not attention.masked:
        return "no band" if attention.listed or mask.indices else "no mask"
    sides = " and ".join(f"{n} {side}" for side, n in (("left", mask.left), ("right", mask.right)) if n is not None)
    return f"{'causal' if (mask.left, mask.right) == (None, 0) else f'window of {sides}'} ({mask.align})"


def _backward_choices(plan: BackwardPlan) -> list[list[str]]:
    otherwise = "never" if plan.attention.mask.indices else "when a call asks"
    return [["deterministic", "always" if plan.deterministic else otherwise]]


def _forward_choices(plan: Plan) -> list[list[str]]:
    rows = []
    if plan.tile_v < plan.attention.head_dim_v:
        rows.append(["V", f"in slices of {plan.tile_v} columns"])
    rows.append(["operands", f"Q from {plan.q_source.upper()}, P from {plan.p_source.upper()}"])
    if plan.fp8_pv:
        rows.append(["FP8", "Q K' and P V in FP8, and O summed in fp32 after each step"])
    elif plan.attention.kv_dtype:
        widened = "Q K' in FP8, and V" if plan.fp8_qk else "Q, K and V" if plan.attention.q_dtype else "K and V"
        converted = ", and Q converted to it" * plan.converts_q
        rows.append(["FP8", f"{widened} widened to {plan.operand_dtype}{converted}"])
    grown = f"when scores outgrow the row's maximum by 2^{plan.rescale_threshold:g}"
    when = grown if plan.rescale_threshold else "whenever a row's maximum grows"
    rows.append(["rescale", when if plan.attention.has_maximum else "never"])
    if plan.polynomial_exp2:
        rows.append(["exp2", f"{plan.polynomial_exp2:.1%} by polynomial"])
    if plan.attention.v_is_k:
        rows.append(["V", "loaded again from K's tensor" if plan.loads_v else "read from K's tile"])
    if plan.cta_group > 1:
        rows.append(["cta_group", "2 CTAs work on each MMA, and load half of K and V each"])
    elif plan.cluster > 1:
        rows.append(["cluster", f"{plan.cluster} CTAs share each K and V load"])
    if order := _ORDERS.get(plan.attention.order):
        rows.append(["order", order])
    return rows


def _roles(plan: Plan) -> str:
    return _table("Warps", [[warp_range(r), r.name, f"{r.registers} registers", r.job] for r in plan.roles])


def warp_range(role: Role) -> str:
    return f"{role.first_warp}-{role.end_warp - 1}" if role.warps > 1 else str(role.first_warp)


def _channels(plan: Plan) -> str:
    rows = [
        [c.name, f"{c.producer.role.name} -> {plan.reader(c).name}", f"{c.stages} slot{'s' * (c.stages > 1)}"]
        for c in plan.channels
    ]
    return _table("Channels", rows)


def _memory(plan: Plan, layout: MemoryMap) -> str:
    widest = len(f"[{layout.memory.capacity}, {layout.memory.capacity})")  # so that a longer ring moves no other row
    rows = [[region.name, region.span.ljust(widest), _shape(region)] for region in layout.regions]
    return _table(memory_summary(plan, layout), rows)


def memory_summary(plan: Plan, layout: MemoryMap) -> str:
    limit = f", {plan.tmem_allocated} allocated" if layout is plan.tmem else f" of {layout.memory.capacity}"
    return f"{layout.memory.name} {layout.memory.unit}: {layout.used} used{limit}"


def _shape(region: Region) -> str:
    size = f"{region.stages} x {region.size}" if region.stages > 1 else str(region.size)
    return f"{size} inside {region.reuses}" if region.reuses else size


def _table(heading: str, rows: Sequence[Sequence[str]]) -> str:
    """Columns widen in steps of 8, so that a changed number seldom moves the other rows of a diff."""
    widths = [(max(map(len, column)) + 9) // 8 * 8 for column in zip(*rows, strict=True)]
    lines = ["".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join([heading, *(f"    {line.rstrip()}" for line in lines)])
