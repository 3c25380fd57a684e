"""Rewrite one sm_100a kernel's PTX so that it runs on sm_90a beside the emulator's device code."""

import re
from dataclasses import dataclass

from fmhagen.emulate.lowering import CTA, Instruction, call, lower
from fmhagen.runtime.errors import KernelError

EXTRA_THREADS = 128  # TENSOR_CORE_THREADS in device/state.cuh
_MAX_THREADS = 1024
_REGISTER_FILE = 65536

_ENTRY = re.compile(r"(?P<head>.*?\.entry\s+[\w$]+\s*\()(?P<parameters>[^)]*)\)(?P<tuning>[^{]*)\{(?P<body>.*)", re.S)
_STATEMENT = re.compile(
    r"(?P<lead>(?:[\s{}]|[\w$]+:(?!:)|\.loc\s[^\n]*)*)(?:@(?P<negated>!?)(?P<guard>[%\w]+)\s+)?"
    r"(?P<opcode>[a-z][\w.:]*)(?P<operands>.*);",
    re.S,
)
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,]+)")


@dataclass(frozen=True)
class Retargeted:
    ptx: str  # without the version and target lines, to follow the emulator's own PTX
    parameters: int  # the kernel's own; the workspace comes after them
    registers: int  # the most that a thread can have, now that the CTA is larger


def retarget(ptx: str) -> Retargeted:
    text = re.sub(r"//[^\n]*", "", ptx.replace("\0", "")).partition(".address_size 64")[2]
    entry = _ENTRY.match(text)
    smem = re.search(r"\.extern \.shared .*?([\w$]+)\[\]", text)
    if not entry or not smem or text.count(".entry") != 1 or re.search(r"^\s*\.shared\s", text, re.M):
        raise KernelError("the emulator takes PTX with exactly one kernel, all of whose shared memory is dynamic")
    threads = _block_size(entry["tuning"])
    body = re.sub(r"[^;]*;", lambda statement: _rewrite(statement[0], threads), entry["body"])
    body = body.replace("%ntid.x", str(threads))
    parameters = [parameter for parameter in entry["parameters"].split(",") if parameter.strip()]
    signature = ",".join([*parameters, ".param .u64 emu_workspace"])
    prologue = (
        f".reg .b64 {CTA}; {{ .reg .b32 emu_smem; ld.param.u64 {CTA}, [emu_workspace]; mov.u32 emu_smem, {smem[1]}; "
        f"{call('emu_enter', CTA, 'emu_smem', result=CTA)} }}"
    )
    launched = threads + EXTRA_THREADS
    kernel = f"{entry['head']}{signature})\n.reqntid {launched}, 1, 1\n{{\n{prologue}{body}"
    # Registers are handed out eight at a time, to warps counted in fours.
    return Retargeted(kernel, len(parameters), min(248, _REGISTER_FILE // (-(-launched // 128) * 128) // 8 * 8))


def _block_size(tuning: str) -> int:
    required = re.search(r"\.reqntid (\d+)(, 1, 1)?\s", tuning)
    if not required or int(required[1]) % 32 or int(required[1]) + EXTRA_THREADS > _MAX_THREADS:
        limit = _MAX_THREADS - EXTRA_THREADS
        raise KernelError(f"the emulator takes a fixed, one-dimensional block of whole warps, up to {limit} threads")
    return int(required[1])


def _rewrite(statement: str, threads: int) -> str:
    parts = _STATEMENT.fullmatch(statement)
    if not parts:
        return statement
    operands = tuple(operand.strip() for operand in _OPERAND.findall(parts["operands"].strip()))
    lowered = lower(Instruction(parts["opcode"], operands, threads))
    if lowered is None:
        return statement
    if parts["guard"]:
        lowered = f"@{'' if parts['negated'] else '!'}{parts['guard']} bra emu_skip; {lowered} emu_skip:"
    return f"{parts['lead']}{{ {lowered} }}"
