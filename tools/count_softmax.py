"""Count the SASS instructions of the softmax loop at head_dim 128, ours beside FlashAttention-4's.

    python -m tools.count_softmax    needs the packages flash-attn-4 and nvidia-cuda-nvdisasm, but no GPU

The loop is the shortest one that holds a tile's exponentials: the one for tiles that need no mask.
"""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from fmhagen.loading.sources import module_of
from fmhagen.runtime.store.compiler import compile_module
from tools import peer

KERNELS = ("hd128_causal_sm100", "hd128_tmemp")
SCORES = 128  # that a thread handles in one round of the loop
LIMIT = 1.10


def disassemble(cubin: Path) -> str:
    (tool,) = (file for file in importlib.metadata.files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm")
    return subprocess.run([tool.locate(), "-c", cubin], capture_output=True, text=True, check=True).stdout


def softmax_loop(cubin: Path) -> Counter[str]:
    """How often each opcode stands in the loop."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in disassemble(cubin).splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\w+)", line):
            opcodes.append(instruction[1])
            if (target := re.search(r"\bBRA\b.*`\((\.L\w+)\)", line)) and target[1] in labels:
                loops.append(Counter(opcodes[labels[target[1]] :]))
    return min((loop for loop in loops if loop["MUFU"] >= SCORES // 2 and loop["LDTM"]), key=Counter.total)


def describe(name: str, loop: Counter[str]) -> str:
    commonest = ", ".join(f"{count} {opcode}" for opcode, count in loop.most_common(7))
    return f"{name}: {loop.total()} instructions, {loop.total() / SCORES:.2f} a score ({commonest})"


def main(workdir: Path) -> int:
    peer.export(128, "bfloat16", workdir)
    theirs = softmax_loop(workdir / "peer.cubin")
    print(describe("FlashAttention-4", theirs))
    failed = False
    for name in KERNELS:
        build = compile_module(module_of(name), workdir)
        ours = softmax_loop(build.cubin)
        ratio = ours.total() / theirs.total()
        print(f"{describe(name, ours)}; ratio {ratio:.3f}, {build.spill_bytes} bytes of spills")
        failed |= ratio > LIMIT or build.spill_bytes > 0
    return int(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
