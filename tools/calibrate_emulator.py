"""Check the emulator against a kernel that is known to be right on Blackwell: FlashAttention-4's causal forward.

    python -m tools.calibrate_emulator compile FOLDER    needs the packages flash-attn-4 and the DSL, but no GPU
    python -m tools.calibrate_emulator run FOLDER        needs a Hopper GPU

The kernel must come out right as it is, under every schedule, and wrong once its PTX has been tampered with.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from fmhagen.emulate import EmulationFault, Emulator, Schedule, schedules, under
from tools import peer

# The peer picks the widest swizzle that divides a row, so these cover 128, 64 and 32 bytes, K-major and MN-major.
DTYPES = {128: "bfloat16", 64: "float16", 96: "bfloat16", 80: "bfloat16"}  # by head_dim
LENGTHS = ((256, 256), (300, 777), (1024, 1024))
ROLES = {"warps 0-3": range(4), "warps 4-7": range(4, 8), "warps 8-11": range(8, 12)} | {
    f"warp {warp}": [warp] for warp in range(12, 16)
}
RIGHT, WRONG = 5e-3, 5e-2  # relative L2 errors


def shift_a_descriptor(ptx: str) -> str:
    """Start the B operand of one MMA 32 bytes late."""
    return with_descriptor(ptx, "add.s64", 2)


def shift_tmem_stores(ptx: str) -> str:
    """Store to TMEM one column to the left."""
    store = r"(tcgen05\.st\S+\s+)\[([^]+]*)\]([^;]*;)"
    return re.sub(store, r"{ .reg .b32 shifted; sub.s32 shifted, \2, 1; \1[shifted]\3 }", ptx)


def swap_the_swizzle(ptx: str) -> str:
    """Tell one MMA that its B operand has the 64-byte swizzle in place of the 128-byte one."""
    return with_descriptor(ptx, "xor.b64", 0b110 << 61)


def with_descriptor(ptx: str, operation: str, operand: int) -> str:
    """Changes the last MMA in the text. The first may work on scores that are all masked."""
    *_, mma = re.finditer(r"((?:@\S+ )?tcgen05\.mma\S+\s+\[[^]]*\], [^,]+, )([^,]+)([^;]*;)", ptx)
    changed = f"{{ .reg .b64 other; {operation} other, {mma[2]}, {operand:#x}; {mma[1]}other{mma[3]} }}"
    return ptx[: mma.start()] + changed + ptx[mma.end() :]


TAMPERINGS: dict[str, Callable[[str], str]] = {
    tamper.__name__: tamper for tamper in (shift_a_descriptor, shift_tmem_stores, swap_the_swizzle)
}


def compile_all(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        workdir = Path(name)
        for head_dim in DTYPES:
            ptx = peer.export(head_dim, DTYPES[head_dim], workdir)
            link(ptx, workdir, folder / f"d{head_dim}.so")
            for label, tamper in TAMPERINGS.items() if head_dim == 128 else ():
                if tamper(ptx) == ptx:
                    sys.exit(f"{label} finds nothing to change in this version of FlashAttention-4")
                link(tamper(ptx), workdir, folder / f"d{head_dim}-{label}.so")
    return 0


def link(ptx: str, workdir: Path, library: Path) -> None:
    import cutlass

    archive = Path(cutlass.__file__).parents[2] / "cu13/lib/libcuda_dialect_runtime_static.a"
    image = Emulator().link_inputs(ptx, workdir)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "peer.so", "peer.o", *image, archive], cwd=workdir, check=True)
    shutil.copy(workdir / "peer.so", library)


def error_of(library: Path, head_dim: int, seq_q: int, seq_k: int, schedule: Schedule) -> float:
    import torch

    from fmhagen.runtime.loader import open_library

    dtype = getattr(torch, DTYPES[head_dim])
    q, k, v = (torch.randn(2, n, 3, head_dim, dtype=dtype, device="cuda") for n in (seq_q, seq_k, seq_k))
    out, lse = torch.full_like(q, torch.nan), torch.empty(2, 3, seq_q, device="cuda")
    scale = head_dim**-0.5
    unused = [*[None] * 10, (None, None), *[None] * 7]
    kernel = open_library(library, "peer")
    with under(schedule):
        Emulator(lenient=True).launch(library, lambda: kernel(q, k, v, out, lse, scale, *unused, seq_q, *[None] * 5))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * scale
    visible = torch.ones(seq_q, seq_k, dtype=torch.bool, device="cuda").tril(seq_k - seq_q)
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v.double())
    return float((out - expected).norm() / expected.norm())


def run_all(folder: Path) -> int:
    failures = 0
    for head_dim in DTYPES:
        for schedule in schedules(ROLES):
            try:
                errors = [error_of(folder / f"d{head_dim}.so", head_dim, *lengths, schedule) for lengths in LENGTHS]
                passed, seen = all(error <= RIGHT for error in errors), " ".join(f"{error:.1e}" for error in errors)
            except EmulationFault as fault:
                passed, seen = False, str(fault)
            print(f"{'ok  ' if passed else 'FAIL'} d{head_dim} {DTYPES[head_dim]}, {schedule.name}: {seen}")
            failures += not passed
    for label in TAMPERINGS:
        try:
            error = error_of(folder / f"d128-{label}.so", 128, *LENGTHS[0], Schedule("eager"))
            passed, seen = not error <= WRONG, f"{error:.1e}"
        except EmulationFault as fault:
            passed, seen = True, str(fault)
        print(f"{'ok  ' if passed else 'FAIL'} d128, {label}, must be wrong: {seen}")
        failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["compile", "run"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    sys.exit((compile_all if arguments.step == "compile" else run_all)(arguments.folder.resolve()))
