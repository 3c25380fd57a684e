"""A cubin's instructions, and what they spend on a score."""

import contextlib
import importlib.metadata
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Direction
from fmhagen.runtime.store.compiler import TIME_LIMIT
from fmhagen.runtime.store.scratch import run_in

PACKAGE = "nvidia-cuda-nvdisasm"
MISSING = f"SASS needs nvdisasm: run `pip install {PACKAGE}`"
_RELU = "F2FP.RELU"  # a ReLU has no exponential: it rides in the rounding
_TAKE_SCORES = ("HGMMA", "QGMMA", "HMMA", "LDTM")


@dataclass(frozen=True)
class _Instruction:
    opcode: str
    target: str  # the label that it may branch to
    goes_on: bool  # whether the next instruction may follow it


@dataclass(frozen=True)
class ScoreLoop:
    opcodes: Counter[str]
    scores: int  # that a thread handles in one round

    @property
    def per_score(self) -> float:
        return self.opcodes.total() / self.scores


def disassembler() -> str | None:
    """The wheel's, or else a CUDA toolkit's."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files(PACKAGE) or ():
            if file.name == "nvdisasm":
                return str(file.locate())
    return shutil.which("nvdisasm")


def disassemble(cubin: Path) -> str:
    """With the source line above each run of instructions, if the cubin has them."""
    if not (tool := disassembler()):
        raise KernelError(MISSING)
    done = run_in(cubin.parent, [tool, "--print-code", "--print-line-info", cubin.name], os.environ, TIME_LIMIT)
    if done.returncode:
        raise KernelError(f"{tool} failed ({done.stderr.strip()}): run `pip install --upgrade {PACKAGE}`")
    return done.stdout


def score_loop(sass: str, direction: Direction = "forward") -> ScoreLoop | None:
    """The shortest loop that takes scores from the tensor cores and rounds weights: the one for tiles with no mask.

    Its roundings count its scores, however it was unrolled. Each packs two weights, or in a backward a weight and
    a gradient's worth. What widens FP8 is counted under another name.
    """
    with_scores = [loop for loop in _loops(sass) if any(loop[opcode] for opcode in _TAKE_SCORES)]
    loops = [loop for loop in with_scores if loop[_RELU] or (loop["F2FP"] and loop["MUFU"])]
    if not loops:
        return None
    loop = min(loops, key=Counter.total)
    return ScoreLoop(loop, (loop["F2FP"] + loop[_RELU]) * (2 if direction == "forward" else 1))


def _loops(sass: str) -> Iterator[Counter[str]]:
    """The opcodes on the shortest way from each label to a branch back to it, and so without rare work."""
    labels: dict[str, int] = {}
    code: list[_Instruction] = []
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?(F2FP\.RELU|F2FP\.F16\.E\dM\d|\w+)", line):
            target = re.search(r"\bBRA\b.*`\((\.L\w+)\)", line)
            leaves = not instruction[1] and re.search(r"\b(EXIT|BRA `\(\S+\)) *;", line)
            code.append(_Instruction(instruction[2], target[1] if target else "", goes_on=not leaves))
    for last, each in enumerate(code):
        if labels.get(each.target, len(code)) <= last:
            yield _shortest_way(code, labels, labels[each.target], last)


def _shortest_way(code: list[_Instruction], labels: dict[str, int], first: int, last: int) -> Counter[str]:
    """By forward branches within the loop. Waits lie past an EXIT and branch back, which makes no loop."""
    if any(each.opcode == "EXIT" and not each.goes_on for each in code[first:last]):
        return Counter()
    ways: dict[int, tuple[str, ...]] = {last: (code[last].opcode,)}
    for at in reversed(range(first, last)):
        onward = [at + 1] * code[at].goes_on + [labels.get(code[at].target, at)]
        if found := [ways[each] for each in onward if each in ways]:
            ways[at] = (code[at].opcode, *min(found, key=len))
    return Counter(ways.get(first, ()))
