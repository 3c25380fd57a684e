"""Rewrite an sm_100a module's PTX so that it runs on sm_90a beside the emulator's device code."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fmhagen.emulate.lowering import CTA, Instruction, call, lower, lower_arithmetic
from fmhagen.runtime.errors import KernelError

EXTRA_THREADS = 128  # TENSOR_CORE_THREADS in device/state.cuh
_MAX_THREADS = 1024
_MOST_PAIRED_THREADS = 512  # a report of a deadlock has room for 32 warps
_REGISTER_FILE = 65536
_MOST_REGISTERS = 248

_ENTRY = re.compile(
    r"(?P<head>.*?\.entry\s+(?P<name>[\w$]+)\s*\()(?P<parameters>[^)]*)\)(?P<tuning>[^{]*)\{(?P<body>.*)", re.S
)
_STATEMENT = re.compile(
    r"(?P<lead>(?:[\s{}]|[\w$]+:(?!:)|\.loc\s[^\n]*)*)(?:@(?P<negated>!?)(?P<guard>[%\w]+)\s+)?"
    r"(?P<opcode>[a-z][\w.:]*)(?P<operands>.*);",
    re.S,
)
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,]+)")


@dataclass(frozen=True)
class Retargeted:
    ptx: str  # without the version and target lines, to follow the emulator's own PTX
    name: str  # of the kernel that uses the tensor core, if any does
    parameters: int  # that kernel's own; the workspace comes after them
    registers: int  # the most that a thread can have, now that the CTA is larger
    paired: bool  # whether it is of cta_group::2


def retarget(ptx: str) -> Retargeted:
    """One kernel gets the emulator. Any others only lose Blackwell's arithmetic, and run as they are."""
    text = re.sub(r"//[^\n]*", "", ptx.replace("\0", "")).partition(".address_size 64")[2]
    parts = re.split(r"(?m)^(?=(?:\.\w+\s+)*\.(?:entry|func)\b)", text)
    users = [part for part in parts if "tcgen05." in part]
    if not users:
        return Retargeted(_rewrite(text, lower_arithmetic), "", 0, _MOST_REGISTERS, False)
    entry = _ENTRY.match(users[0]) if len(users) == 1 else None
    if not entry:
        raise KernelError("the emulator takes PTX in which at most one kernel, and no function, uses tcgen05")
    groups = set(re.findall(r"tcgen05\.[\w.]*cta_group::(\d)", entry["body"]))
    if len(groups) > 1:
        raise KernelError("the kernel mixes cta_group::1 and cta_group::2, which the ISA forbids")
    paired = groups == {"2"}
    threads = _block_size(entry["tuning"], _MOST_PAIRED_THREADS if paired else _MAX_THREADS - EXTRA_THREADS)
    cluster = "".join(re.findall(r"\.(?:reqnctapercluster|explicitcluster).*\n", entry["tuning"]))
    parameters = [parameter for parameter in entry["parameters"].split(",") if parameter.strip()]
    signature = ",".join([*parameters, ".param .u64 emu_workspace"])
    body = _rewrite(entry["body"], lambda opcode, operands: lower(Instruction(opcode, operands, threads)))
    launched = threads + EXTRA_THREADS
    kernel = (
        f"{entry['head']}{signature})\n.reqntid {launched}, 1, 1\n{cluster}{{\n"
        f"{_prologue(text, entry['body'])}{body.replace('%ntid.x', str(threads))}"
    )
    module = "".join(kernel if part is users[0] else _rewrite(part, lower_arithmetic) for part in parts)
    # Registers are handed out eight at a time, to warps counted in fours.
    registers = min(_MOST_REGISTERS, _REGISTER_FILE // (-(-launched // 128) * 128) // 8 * 8)
    return Retargeted(module, entry["name"], len(parameters), registers, paired)


def _block_size(tuning: str, limit: int) -> int:
    required = re.search(r"\.reqntid (\d+)(, 1, 1)?\s", tuning)
    if not required or int(required[1]) % 32 or int(required[1]) > limit:
        raise KernelError(f"the emulator takes a fixed, one-dimensional block of whole warps, up to {limit} threads")
    return int(required[1])


def _prologue(module: str, body: str) -> str:
    used = [name for name in re.findall(r"\.extern \.shared .*?([\w$]+)\[\]", module) if name in body]
    if not used or re.search(r"^\s*\.shared\s", body, re.M):
        raise KernelError("the emulator takes a kernel whose shared memory is all dynamic")
    return (
        f".reg .b64 {CTA}; {{ .reg .b32 emu_smem; ld.param.u64 {CTA}, [emu_workspace]; mov.u32 emu_smem, {used[0]}; "
        f"{call('emu_enter', CTA, 'emu_smem', result=CTA)} }}"
    )


def _rewrite(text: str, replacement: Callable[[str, tuple[str, ...]], str | None]) -> str:
    def rewrite_one(statement: re.Match[str]) -> str:
        parts = _STATEMENT.fullmatch(statement[0])
        if not parts:
            return statement[0]
        operands = tuple(operand.strip() for operand in _OPERAND.findall(parts["operands"].strip()))
        lowered = replacement(parts["opcode"], operands)
        if lowered is None:
            return statement[0]
        if parts["guard"]:
            lowered = f"@{'' if parts['negated'] else '!'}{parts['guard']} bra emu_skip; {lowered} emu_skip:"
        return f"{parts['lead']}{{ {lowered} }}"

    return re.sub(r"[^;]*;", rewrite_one, text)
