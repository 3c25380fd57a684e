"""Asks the DSL how it lays out the fragments of a plan's MMAs. It traces, and needs no GPU."""

from dataclasses import dataclass
from typing import Any

from fmhagen.codegen.families.backward.rules import BackwardPlan
from fmhagen.codegen.families.sm90_thin.planner import Sm90ThinPlan
from fmhagen.codegen.families.sm100.planner import Sm100Plan
from fmhagen.codegen.model.allocator import round_up
from fmhagen.codegen.model.hardware import ARCHITECTURES, MMA_MAX_N
from fmhagen.codegen.model.plan import Plan
from fmhagen.codegen.report.products import products
from fmhagen.runtime.store.compiler import dsl_version


@dataclass(frozen=True)
class Fragment:
    name: str
    memory: str
    rows: int
    columns: int
    dtype: str
    layout: str
    size: int  # of one stage: in TMEM columns, in each thread's registers, or in SMEM bytes
    threads: str | None = None  # in registers: from (thread, value) to a place in one MMA's tile, counted down columns


def fragments(plan: Plan) -> list[Fragment]:
    dsl_version()  # says what to do if there is none
    from cutlass import cute

    found: list[Fragment] = []

    @cute.jit  # type: ignore[untyped-decorator]
    def trace() -> None:
        found.extend(_of_backward(plan) if isinstance(plan, BackwardPlan) else _of_forward(plan))

    cute.compile(trace, options=f"--gpu-arch {plan.attention.arch}")
    return found


def _of_backward(plan: BackwardPlan) -> list[Fragment]:
    return [
        _accumulator(each.name, plan, _mma(plan, each.rows, min(each.columns, MMA_MAX_N), each.left_source, "K"))
        for each in products(plan)
    ]


def _of_forward(plan: Plan) -> list[Fragment]:
    """Where O is wider than an MMA, it is several such parts."""
    if isinstance(plan, Sm90ThinPlan):
        return _of_warp(plan)
    rows, o_columns = ARCHITECTURES[plan.attention.arch].mma_rows, min(plan.tile_v, MMA_MAX_N)
    if isinstance(plan, Sm100Plan):
        rows, o_columns = plan.shape.rows, plan.shape.pv_mma_columns
    qk, pv = _mma(plan, rows, plan.tile_kv, plan.q_source, "K"), _mma(plan, rows, o_columns, plan.p_source, "MN")
    p = _weights(plan, _fp8_mma(rows, o_columns) if plan.fp8_pv else pv)
    return [_accumulator("S", plan, qk), p, _accumulator("O", plan, pv)]


def _of_warp(plan: Sm90ThinPlan) -> list[Fragment]:
    """A warp has its team's keys, and its part of O's columns."""
    import cutlass
    from cutlass.cute.nvgpu import warp

    mma = cutlass.cute.make_tiled_mma(warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float32, (plan.tile_q, 8, 16)))
    keys, columns = (plan.tile_q, plan.tile_kv // plan.teams), (plan.tile_q, plan.pv_columns // plan.parts)
    s, o = (mma.make_fragment_C(mma.partition_shape_C(shape)) for shape in (keys, columns))
    p = mma.make_fragment_A(mma.partition_shape_A(keys))
    return [
        _held("S", plan, keys, "fp32", s, mma.tv_layout_C),
        _held("P", plan, keys, plan.operand_dtype, p, mma.tv_layout_A),
        _held("O", plan, columns, "fp32", o, mma.tv_layout_C),
    ]


def _fp8_mma(rows: int, columns: int) -> Any:
    import cutlass
    from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

    types = cutlass.Float8E4M3FN, cutlass.Float8E4M3FN, cutlass.Float32
    operands = warpgroup.OperandSource.RMEM, OperandMajorMode.K, OperandMajorMode.K
    return cutlass.cute.make_tiled_mma(warpgroup.MmaF8Op(*types, (rows, columns, 32), *operands))


def _in_blocks(plan: Plan, columns: int) -> int:
    return round_up(columns, plan.attention.element.swizzle_columns)


def _mma(plan: Plan, rows: int, columns: int, a_source: str, b_major: str) -> Any:
    """On Blackwell one CTA lays 64 rows out as each of a pair does, and the DSL describes only the pair."""
    import cutlass
    from cutlass.cute import nvgpu

    element, architecture = plan.attention.element, ARCHITECTURES[plan.attention.arch]
    unit, shape = getattr(nvgpu, architecture.mma), (architecture.mma_rows, columns, element.mma_depth)
    types = getattr(cutlass, element.dsl), cutlass.Float32
    group = [unit.CtaGroup.ONE if rows == architecture.mma_rows else unit.CtaGroup.TWO] if plan.tmem else []
    operands = unit.OperandSource[a_source.upper()], nvgpu.OperandMajorMode.K, nvgpu.OperandMajorMode[b_major]
    return cutlass.cute.make_tiled_mma(unit.MmaF16BF16Op(*types, shape, *group, *operands))


def _accumulator(name: str, plan: Plan, mma: Any) -> Fragment:
    fragment = mma.make_fragment_C(mma.partition_shape_C(mma.shape_mnk[:2]))
    return _held(name, plan, (_own_rows(mma), mma.shape_mnk[1]), "fp32", fragment, mma.tv_layout_C)


def _own_rows(mma: Any) -> int:
    is_pair = "TWO" in str(getattr(mma.op, "cta_group", ""))
    return int(mma.shape_mnk[0]) // (1 + is_pair)


def _weights(plan: Plan, pv: Any) -> Fragment:
    from cutlass import cute

    from fmhagen.codegen.device.common.tma import tile_layout

    rows, dtype = _own_rows(pv), "e4m3" if plan.fp8_pv else plan.operand_dtype
    if plan.p_source == "smem":
        layout = tile_layout(rows, _in_blocks(plan, plan.tile_kv))
        return Fragment("P", "smem", rows, plan.tile_kv, dtype, str(layout), cute.size_in_bytes(pv.op.a_dtype, layout))
    shape = rows, plan.tile_kv
    return _held("P", plan, shape, dtype, pv.make_fragment_A(pv.partition_shape_A(shape)), pv.tv_layout_A)


def _held(name: str, plan: Plan, shape: tuple[int, int], dtype: str, tensor: Any, threads: Any) -> Fragment:
    from cutlass import cute
    from cutlass.cute.nvgpu import tcgen05

    if plan.tmem:
        return Fragment(name, "tmem", *shape, dtype, str(tensor.layout), tcgen05.find_tmem_tensor_col_offset(tensor))
    registers = cute.size(tensor) * tensor.element_type.width // 32
    return Fragment(name, "rmem", *shape, dtype, str(tensor.layout), registers, str(threads))


def describe(plan: Plan, found: list[Fragment]) -> str:
    units = {"tmem": "TMEM columns", "rmem": "registers a thread", "smem": "SMEM bytes"}
    lines = [f"Fragments, from the DSL {dsl_version()}"]
    for fragment in found:
        layout, region = plan.tmem if fragment.memory == "tmem" else plan.smem, fragment.name.lower().rstrip("'")
        held = layout[region if region in layout else "sums"] if layout and fragment.memory != "rmem" else None
        starts = range(held.start, held.end, held.stride) if held else ()
        places = ", ".join(f"[{start}, {start + fragment.size})" for start in starts)
        size = f"{fragment.size} {units[fragment.memory]}{f' at {places}' if places else ''}"
        lines.append(f"    {fragment.name:4}{fragment.rows} x {fragment.columns} {fragment.dtype}, {size}")
        lines.append(f"        layout   {fragment.layout}")
        lines += [f"        threads  {fragment.threads}"] if fragment.threads else []
    return "\n".join(lines)
