"""Count the SASS instructions of the softmax loop at head_dim 128, ours beside FlashAttention-4's.

    python -m tools.count_softmax    needs the packages flash-attn-4 and nvidia-cuda-nvdisasm, but no GPU

The loop is the shortest one that holds a tile's exponentials: the one for tiles that need no mask.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from fmhagen.loading.sources import module_of
from fmhagen.runtime.store.compiler import compile_module
from fmhagen.workbench import sass
from tools import peer

KERNELS = ("hd128_causal_sm100", "hd128_tmemp")
SCORES = 128  # that a thread handles in one round of the loop
LIMIT = 1.10


def softmax_loop(cubin: Path) -> Counter[str]:
    """How often each opcode stands in the loop."""
    loop = sass.score_loop(sass.disassemble(cubin))
    assert loop and loop.scores == SCORES, loop
    return loop.opcodes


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
