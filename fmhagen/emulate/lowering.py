"""What stands in on Hopper for each instruction that is Blackwell's alone, or that the emulator has to watch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fmhagen.runtime.errors import KernelError

CTA = "%emu_cta"  # the register that holds the emulator's state, and the first argument of every hook
COLUMN_BYTES = 128 * 4

# An instruction of these families is either lowered or refused. Any other is left to the sm_90a assembler to judge.
_WATCHED = re.compile(
    r"tcgen05\.|clusterlaunchcontrol\.|mbarrier\.|barrier\.|bar\.(?!warp)|wgmma\.|stmatrix\.|st\.(async|bulk)"
    r"|cp\.async\.mbarrier|cp\..*(multicast|cta_group::2|bulk_group)"
)
_SHARED = r"(\.shared(::cta|::cluster)?)"
_ORDER = r"(\.(release|acquire|relaxed))?(\.(cta|cluster))?"


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[str, ...]
    kernel_threads: int

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)};"


Lowering = Callable[[Instruction], str]
_LOWERINGS: list[tuple[re.Pattern[str], Lowering]] = []


def lower(instruction: Instruction) -> str | None:
    """PTX for sm_90a, or None where the instruction stays as it is."""
    for pattern, lowering in _LOWERINGS:
        if pattern.fullmatch(instruction.opcode):
            return lowering(instruction)
    if _WATCHED.match(instruction.opcode):
        raise KernelError(f"the emulator does not model the instruction {instruction.opcode}")
    return lower_arithmetic(instruction.opcode, instruction.operands)


def call(hook: str, *arguments: str, wide: Sequence[int] = (0,), result: str | None = None) -> str:
    """A call of a device function. The arguments at the `wide` positions have 64 bits, as does the result."""
    text = ""
    for i, value in enumerate(arguments):
        kind = "b64" if i in wide else "b32"
        text += f".param .{kind} emu_p{i}; st.param.{kind} [emu_p{i}], {value}; "
    names = ", ".join(f"emu_p{i}" for i in range(len(arguments)))
    if result is None:
        return f"{{ {text}call {hook}, ({names}); }} "
    return f"{{ {text}.param .b64 emu_r; call (emu_r), {hook}, ({names}); ld.param.b64 {result}, [emu_r]; }} "


def _lowers(opcode: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        _LOWERINGS.append((re.compile(opcode), lowering))
        return lowering

    return register


def _address(operand: str, register: str = "emu_at", bits: int = 32) -> str:
    base, _, offset = operand.strip("[]").partition("+")
    moved = f"mov.b{bits} {register}, {base}; add.s{bits} {register}, {register}, {offset or 0}; "
    return f".reg .b{bits} {register}; {moved}"


def _elements(vector: str) -> list[str]:
    return [element.strip() for element in vector.strip("{}").split(",")]


@_lowers(r"ret|exit")
def _exit(op: Instruction) -> str:
    return call("emu_exit", CTA) + "exit;"


@_lowers(r"setmaxnreg\..*")
def _register_split(op: Instruction) -> str:
    return ""


@_lowers(r"tcgen05\.alloc\.cta_group::[12]\.sync\.aligned\.shared::cta\.b32")
def _alloc(op: Instruction) -> str:
    return _address(op.operands[0]) + call("emu_alloc", CTA, "emu_at", op.operands[1])


@_lowers(r"tcgen05\.dealloc\.cta_group::[12]\.sync\.aligned\.b32")
def _dealloc(op: Instruction) -> str:
    return call("emu_dealloc", CTA, *op.operands)


@_lowers(r"tcgen05\.relinquish_alloc_permit\.cta_group::[12]\.sync\.aligned")
def _relinquish(op: Instruction) -> str:
    return call("emu_relinquish", CTA)


@_lowers(r"tcgen05\.fence::(before|after)_thread_sync")
def _thread_sync_fence(op: Instruction) -> str:
    return call("emu_fence_before_sync" if "before" in op.opcode else "emu_fence_after_sync", CTA)


@_lowers(r"tcgen05\.(ld|st)\.sync\.aligned\.32x32b\.x\d+\.b32")
def _access(op: Instruction) -> str:
    is_store = op.opcode.startswith("tcgen05.st")
    where, vector = op.operands if is_store else op.operands[::-1]
    values = _elements(vector)
    start = call("emu_access", CTA, "emu_at", str(len(values)), str(int(is_store)), result="emu_cell")
    move = "st.global.b32 [emu_cell+{1}], {0}; " if is_store else "ld.global.b32 {0}, [emu_cell+{1}]; "
    moves = "".join(move.format(value, COLUMN_BYTES * i) for i, value in enumerate(values))
    return f"{_address(where)}.reg .b64 emu_cell; {start}cvta.to.global.u64 emu_cell, emu_cell; {moves}"


@_lowers(r"tcgen05\.wait::(ld|st)\.sync\.aligned")
def _finish_accesses(op: Instruction) -> str:
    return call("emu_finish_accesses", CTA, str(int("::st" in op.opcode)))


@_lowers(r"tcgen05\.mma(\.cta_group::[12]|\.ws\.cta_group::1)\.kind::(f16|f8f6f4)(\.collector::(a|b0)::discard)?")
def _mma(op: Instruction) -> str:
    d, a, b, shape, *rest = op.operands
    lane_masks = _elements(rest.pop(0)) if rest[0].startswith("{") else []
    if rest[1:] not in ([], ["0"] * (".ws." in op.opcode)):  # a mask of 0 hides no column
        raise KernelError("the emulator does not model tcgen05.mma with a scaled accumulator or a mask of columns")
    in_tmem = a.startswith("[")
    text = _address(d) + ".reg .b64 emu_a; .reg .b32 emu_off, emu_add; mov.b32 emu_off, 0; "
    text += _address(a, "emu_t") + "cvt.u64.u32 emu_a, emu_t; " if in_tmem else f"mov.b64 emu_a, {a}; "
    text += "".join(f"or.b32 emu_off, emu_off, {mask}; " for mask in lane_masks)
    text += f"mov.b32 emu_add, {rest[0]}; " if rest[0].isdigit() else f"selp.b32 emu_add, 1, 0, {rest[0]}; "
    form = str(in_tmem + 2 * (".ws." in op.opcode) + 4 * ("f8f6f4" in op.opcode))
    return text + call("emu_mma", CTA, "emu_at", "emu_a", form, b, shape, "emu_off", "emu_add", wide=(0, 2, 4))


@_lowers(r"tcgen05\.cp\.cta_group::1\.(128x256b|64x128b\.warpx2::02_13)")
def _copy(op: Instruction) -> str:
    rows = "128" if "128x256b" in op.opcode else "64"
    return _address(op.operands[0]) + call("emu_copy", CTA, "emu_at", op.operands[1], rows, wide=(0, 2))


@_lowers(r"tcgen05\.commit\.cta_group::[12]\.mbarrier::arrive::one\.shared::cluster(\.multicast::cluster)?\.b64")
def _commit(op: Instruction) -> str:
    where, ranks, *_ = (*op.operands, "0")
    widened = f".reg .b16 emu_mask; .reg .b32 emu_ranks; mov.b16 emu_mask, {ranks}; cvt.u32.u16 emu_ranks, emu_mask; "
    return _address(where) + widened + call("emu_commit", CTA, "emu_at", "emu_ranks")


@_lowers(r"cp\.async\.bulk\.tensor\.\dd\.shared::cluster\.global(?!.*multicast)\..*\.cta_group::2")
def _pair_copy(op: Instruction) -> str:
    target, source, barrier, *hint = op.operands
    own = ".reg .b32 emu_rank; mov.u32 emu_rank, %cluster_ctarank; mad.lo.u32 emu_at, emu_rank, 0x1000000, emu_at; "
    copy = Instruction(op.opcode.removesuffix(".cta_group::2"), (target, source, "[emu_at]", *hint), op.kernel_threads)
    return _address(barrier) + call("emu_pair_copy", CTA, "emu_at") + own + str(copy)


@_lowers(r"st\.async(\.weak)?\.shared::cluster\.mbarrier::complete_tx::bytes\.[bsu]32")
def _store_in_peer(op: Instruction) -> str:
    return str(op)


@_lowers(rf"mbarrier\.init{_SHARED}\.b64")
def _mbarrier_init(op: Instruction) -> str:
    return _address(op.operands[0]) + call("emu_mbarrier_init", CTA, "emu_at", op.operands[1])


@_lowers(rf"mbarrier\.arrive(\.expect_tx)?{_ORDER}{_SHARED}\.b64")
def _mbarrier_arrive(op: Instruction) -> str:
    # The state that it returns is of use only to the waits that take no parity, and those are refused.
    _state, where, amount, *_ = (*op.operands, "1")
    hook = "emu_mbarrier_arrive_expecting" if "expect_tx" in op.opcode else "emu_mbarrier_arrive"
    return _address(where) + call(hook, CTA, "emu_at", amount)


@_lowers(rf"cp\.async\.mbarrier\.arrive{_SHARED}\.b64")
def _arrive_after_gather(op: Instruction) -> str:
    # It counts as no arrival, and only holds the phase open, as TMA's bytes do.
    return _address(op.operands[0]) + call("emu_gathered", CTA, "emu_at") + str(op)


@_lowers(rf"mbarrier\.try_wait\.parity{_ORDER}{_SHARED}\.b64")
def _mbarrier_wait(op: Instruction) -> str:
    done, where, parity = op.operands[:3]
    return _address(where) + call("emu_mbarrier_wait", CTA, "emu_at", parity) + f"setp.eq.u32 {done}, 0, 0;"


@_lowers(r"(bar|barrier)(\.cta)?\.(sync|arrive)(\.aligned)?")
def _named_barrier(op: Instruction) -> str:
    barrier, threads, *_ = (*op.operands, str(op.kernel_threads))
    return call("emu_named_barrier", CTA, barrier, threads, str(int(".sync" in op.opcode)))


@_lowers(r"barrier\.cluster\.(arrive(\.release|\.relaxed)?|wait(\.acquire)?)(\.aligned)?")
def _cluster_barrier(op: Instruction) -> str:
    return call("emu_cluster_arrive" if ".arrive" in op.opcode else "emu_cluster_wait", CTA)


@_lowers(r"bar\.warp\.sync")
def _warp_sync(op: Instruction) -> str:
    return str(op) + call("emu_warp_sync", CTA)


@_lowers(r"fence\.mbarrier_init\.release\.cluster")
def _init_fence(op: Instruction) -> str:
    return str(op) + call("emu_init_fence", CTA)


@_lowers(r"nanosleep\.u32")
def _sleep(op: Instruction) -> str:
    return call("emu_sleep", CTA)


@_lowers(r"st(\.\w+)*\.shared(::cta)?\..*")
def _smem_store(op: Instruction) -> str:
    return _address(op.operands[0]) + call("emu_smem_store", CTA, "emu_at") + str(op)


@_lowers(rf"fence\.proxy\.async{_SHARED}?")
def _proxy_fence(op: Instruction) -> str:
    return str(op) + call("emu_proxy_fence", CTA)


@_lowers(r"cp\.async\.bulk\.tensor\.4d\.global\.shared::cta(\.tile)?\.bulk_group(\.L2::cache_hint)?")
def _bulk_store(op: Instruction) -> str:
    tensor_map, _, coordinates = op.operands[0].strip("[]").partition(",")
    arguments = (tensor_map, *_elements(coordinates.strip()), "emu_at", "0")
    return _address(op.operands[1]) + call("emu_bulk_store", CTA, *arguments, wide=(0, 1))


@_lowers(r"cp\.async\.bulk\.global\.shared::cta\.bulk_group")
@_lowers(r"cp\.reduce\.async\.bulk\.global\.shared::cta\.bulk_group\.add\.f32")
def _bulk_bytes(op: Instruction) -> str:
    (target, source, size), kind = op.operands, "2" if ".reduce." in op.opcode else "1"  # as in device/state.cuh
    text = _address(target, "emu_to", bits=64) + _address(source)
    return text + call("emu_bulk_store", CTA, "emu_to", size, "0", "0", "0", "emu_at", kind, wide=(0, 1))


@_lowers(r"cp\.async\.bulk\.commit_group")
def _bulk_commit(op: Instruction) -> str:
    return call("emu_bulk_commit", CTA)


@_lowers(r"cp\.async\.bulk\.wait_group(\.read)?")
def _bulk_wait(op: Instruction) -> str:
    return call("emu_bulk_wait", CTA, op.operands[0])


@_lowers(r"clusterlaunchcontrol\.try_cancel\..*")
def _try_cancel(op: Instruction) -> str:
    # Cancelling may always fail. Here it does, so each CTA runs the work of its own index.
    return f"mbarrier.complete_tx.relaxed.cta.shared::cta.b64 {op.operands[1]}, 16;"


@_lowers(r"clusterlaunchcontrol\.query_cancel\.(is_canceled|get_first_ctaid::[xyz])\..*")
def _query_cancel(op: Instruction) -> str:
    return f"setp.ne.u32 {op.operands[0]}, 0, 0;" if "is_canceled" in op.opcode else f"mov.b32 {op.operands[0]}, 0;"


def lower_arithmetic(opcode: str, operands: tuple[str, ...]) -> str | None:
    """Blackwell's packed, three-input, mixed-precision and 32-byte instructions, as several of Hopper's."""
    if re.fullmatch(r"(add|sub|mul|fma)(\.\w+)*\.f32x2", opcode):
        return _in_halves(opcode.removesuffix("x2"), operands)
    if re.fullmatch(r"(min|max)(\.ftz)?(\.NaN)?\.f32", opcode) and len(operands) == 4:
        result, a, b, c = operands
        return f".reg .f32 emu_x; {opcode} emu_x, {a}, {b}; {opcode} {result}, emu_x, {c};"
    if mixed := re.fullmatch(r"((add|sub|fma)(?:\.\w+)*\.f32)\.(b?f16)", opcode):
        result, *narrow, last = operands
        widened = "".join(f"cvt.f32.{mixed[3]} emu_x{i}, {source}; " for i, source in enumerate(narrow))
        sources = "".join(f"emu_x{i}, " for i in range(len(narrow)))
        return f".reg .f32 emu_x<2>; {widened}{mixed[1]} {result}, {sources}{last};"
    if opcode == "st.global.v4.b64":
        a, b, c, d = _elements(operands[1])
        halves = f"st.global.v2.b64 [emu_to], {{{a}, {b}}}; st.global.v2.b64 [emu_to+16], {{{c}, {d}}};"
        return _address(operands[0], "emu_to", bits=64) + halves
    return None


def _in_halves(opcode: str, operands: tuple[str, ...]) -> str:
    result, *sources = operands
    count = len(operands)
    text = f".reg .b32 emu_lo<{count}>, emu_hi<{count}>; .reg .b64 emu_pair; "
    for i, source in enumerate(sources, 1):
        text += f"mov.b64 emu_pair, {source}; mov.b64 {{emu_lo{i}, emu_hi{i}}}, emu_pair; "
    for half in ("lo", "hi"):
        text += f"{opcode} {', '.join(f'emu_{half}{i}' for i in range(count))}; "
    return text + f"mov.b64 {result}, {{emu_lo0, emu_hi0}};"
