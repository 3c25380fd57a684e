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
    done = run_in(cubin.parent, [tool, "--print-code", "--print-line-info", cubin], os.environ, TIME_LIMIT)
    if done.returncode:
        raise KernelError(f"{tool} failed ({done.stderr.strip()}): run `pip install --upgrade {PACKAGE}`")
    return done.stdout


def score_loop(sass: str, direction: Direction = "forward") -> ScoreLoop | None:
    """The shortest loop that takes scores from the tensor cores and rounds weights: the one for tiles with no mask.

    Its roundings count its scores, however it was unrolled. Each packs two weights, or in a backward a weight and
    a gradient's worth.
    """
    loops = [loop for loop in _loops(sass) if loop["F2FP"] and loop["MUFU"] and loop["HGMMA"] + loop["LDTM"]]
    if not loops:
        return None
    loop = min(loops, key=Counter.total)
    return ScoreLoop(loop, loop["F2FP"] * (2 if direction == "forward" else 1))


def _loops(sass: str) -> Iterator[Counter[str]]:
    """The opcodes from each label to a branch back to it."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\w+)", line):
            opcodes.append(instruction[1])
            if (target := re.search(r"\bBRA\b.*`\((\.L\w+)\)", line)) and target[1] in labels:
                yield Counter(opcodes[labels[target[1]] :])
