"""Check the emulator against kernels that are known to be right on Blackwell: FlashAttention-4's and FFPA's.

    python -m tools.calibrate_emulator compile FOLDER    needs benchmarks/requirements.txt and the DSL, but no GPU
    python -m tools.calibrate_emulator run FOLDER        needs a Hopper GPU

Each kernel must come out right as it is, under every schedule, and wrong once its PTX has been tampered with.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fmhagen.emulate import EmulationFault, Emulator, Schedule, schedules, under
from tools.calibrate_emulator import recording
from tools.calibrate_emulator.peers import PEERS
from tools.calibrate_emulator.tampering import TAMPERINGS

RIGHT, WRONG = 5e-3, 5e-2  # relative L2 errors


def compile_peer(name: str, folder: Path, workdir: Path) -> None:
    """A library for each launch, in a folder for the peer and in one for each tampering."""
    os.environ.update(FLASH_ATTENTION_ARCH="sm_100a", FLASH_ATTENTION_NUM_SMS="132")
    os.environ.update(CUTE_DSL_ARCH="sm_100a", CUTE_DSL_KEEP="ptx,cubin", CUTE_DSL_DUMP_DIR=str(workdir))
    from torch._subclasses.fake_tensor import FakeTensorMode

    from fmhagen.runtime.store import trace

    peer = PEERS[name]
    with FakeTensorMode():
        inputs = peer.fake_inputs()
        launches, results = recording.launches_of(lambda: peer.front_end(peer, inputs))
    for tamper in (None, *TAMPERINGS.get(name, ())):
        own = folder / (f"{name}-{tamper.__name__}" if tamper else name)
        own.mkdir(parents=True, exist_ok=True)
        recording.write(own / "launches.json", launches, inputs, results)
        for number, (compiled, _) in enumerate(launches):
            ptx = str(compiled.__ptx__).rstrip("\0")
            if tamper and tamper(ptx) == ptx:
                sys.exit(f"{tamper.__name__} finds nothing to change in this version of {name}")
            trace.write_object(compiled, str(workdir / "peer.o"))
            image = Emulator().link_inputs(tamper(ptx) if tamper else ptx, workdir)
            linking = ["cc", "-shared", "-fPIC", "-o", str(own / f"{number}.so"), "peer.o", *image]
            subprocess.run([*linking, trace.runtime_archive()], cwd=workdir, check=True)


def error_of(name: str, folder: Path, schedule: Schedule) -> float:
    from fmhagen.runtime.loader import open_library

    def launch(number: int, arguments: tuple[object, ...]) -> None:
        library = folder / f"{number}.so"
        Emulator(lenient=True).launch(library, functools.partial(open_library(library), *arguments))

    inputs, expected = PEERS[name].problem("cuda")
    with under(schedule):
        results = recording.replay(folder / "launches.json", launch, inputs)
    errors = [(result - right).norm() / right.norm() for result, right in zip(results, expected, strict=True)]
    return max(float(error.nan_to_num(nan=1.0)) for error in errors)


def verdicts(name: str, folder: Path) -> Iterator[tuple[bool, str]]:
    """The last warpgroup's warps have a role each."""
    last = PEERS[name].warps - 4
    groups = {f"warps {first}-{first + 3}": range(first, first + 4) for first in range(0, last, 4)}
    every = schedules(groups | {f"warp {warp}": range(warp, warp + 1) for warp in range(last, last + 4)})
    trials = [(name, each) for each in every] + [(f"{name}-{t.__name__}", every[0]) for t in TAMPERINGS.get(name, ())]
    for own, schedule in trials:
        try:
            error = error_of(name, folder / own, schedule)
            passed, seen = error <= RIGHT if own == name else error > WRONG, f"{error:.1e}"
        except EmulationFault as fault:
            passed, seen = own != name, str(fault)
        yield passed, f"{own}, {schedule.name if own == name else 'must be wrong'}: {seen}"


def main(step: str, folder: Path, names: list[str]) -> int:
    if step == "compile" and len(names) > 1:  # a front end compiles a kernel only once in a process
        command = [sys.executable, "-m", "tools.calibrate_emulator", step, str(folder), "--only"]
        return max(subprocess.run([*command, name]).returncode for name in names)
    if step == "compile":
        with tempfile.TemporaryDirectory() as workdir:
            compile_peer(names[0], folder, Path(workdir))
        return 0
    failures = 0
    for name in names:
        print(f"{name}: {PEERS[name].shows}")
        for passed, line in verdicts(name, folder):
            print(f"  {'ok  ' if passed else 'FAIL'} {line}", flush=True)
            failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["compile", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=list(PEERS), help="may be repeated")
    arguments = parser.parse_args()
    sys.exit(main(arguments.step, arguments.folder.resolve(), arguments.only or list(PEERS)))
