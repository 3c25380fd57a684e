"""The steps that compile and time. `prepare` needs no GPU, and `run` needs no DSL."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

import fmhagen
from benchmarks import peers
from benchmarks.grid import CUDNN, GEMM, OURS, Row
from benchmarks.results import Measurement, Results
from fmhagen.bench import timing
from fmhagen.bench.workload import Attention, Workload, ours, sdpa
from fmhagen.cli.compile import compile_all
from fmhagen.runtime.bundle import Bundle
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.kernel import Kernel
from fmhagen.sources import target_of
from fmhagen.verify.inputs import Inputs

GEMM_SIZE = 8192
GEMM_FLOPS = 2 * GEMM_SIZE**3
ROWS_PER_GEMM = 8


def prepare(rows: Sequence[Row], folder: Path) -> None:
    specs = {_spec_path(folder, row): row.spec for row in rows}
    for path, text in specs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    if not compile_all([target_of(path) for path in specs], Bundle(folder / "bundle")):
        raise KernelError("some of our kernels did not compile")
    peers.prepare(rows, folder / "peers")


def run(rows: Sequence[Row], folder: Path, results_path: Path) -> bool:
    """Time every row, saving the results after each. Returns whether every contender was right."""
    if missing := [row.label for row in rows if not _spec_path(folder, row).exists()]:
        raise KernelError(f"{folder} has no kernel for {missing[0]}: run the prepare step")
    kernels = {spec: fmhagen.load(spec, folder / "bundle") for spec in {_spec_path(folder, row) for row in rows}}
    a, b = torch.randn((2, GEMM_SIZE, GEMM_SIZE), dtype=torch.bfloat16, device="cuda")
    gemm = {GEMM: lambda: a @ b}
    results = Results(gpu=torch.cuda.get_device_name(), versions=_versions(folder), gemm_tflops=[], rows={})
    for index, row in enumerate(rows):
        if index % ROWS_PER_GEMM == 0:
            results.gemm_tflops.append(GEMM_FLOPS / timing.compare(gemm)[GEMM] / 1e12)
        # The GEMM takes turns with a row where it is the only yardstick, or where the card's state is not the usual.
        yardstick = gemm if row.sustained or not row.peers else {}
        results.rows[row.label] = measured = _measure(row, kernels[_spec_path(folder, row)], folder, dict(yardstick))
        results_path.write_text(results.model_dump_json(indent=2) + "\n")
        speeds = ", ".join(f"{name} {speed:.0f}" for name, speed in measured.tflops.items())
        ratio = f", ratio {measured.ratio:.3f}" if measured.ratio else ""
        print(f"{row.label}: {speeds}{ratio}, {results.share_of_gemm(row.label):.2f} of the GEMM", flush=True)
        for name, misses in measured.misses.items():
            print(f"  {name} is wrong: {misses[0]}")
    return not any(measured.misses for measured in results.rows.values())


def _measure(row: Row, kernel: Kernel, folder: Path, yardstick: dict[str, timing.Contender]) -> Measurement:
    workload = Workload(kernel.interface, row.seq, row.batch, row.heads_q, row.heads_kv)
    inputs = workload.inputs(torch.device("cuda"))
    contenders = {OURS: ours(kernel, inputs)} | {name: _peer(name, row, workload, inputs, folder) for name in row.peers}
    check = workload.checker(inputs)
    misses = {name: found for name, contender in contenders.items() if (found := check(contender))}
    seconds = timing.compare({**contenders, **yardstick}, timing.SUSTAINED if row.sustained else timing.BURSTS)
    tflops = {name: (GEMM_FLOPS if name == GEMM else workload.flops) / taken / 1e12 for name, taken in seconds.items()}
    return Measurement(tflops={name: round(speed, 1) for name, speed in tflops.items()}, misses=misses)


def _peer(name: str, row: Row, workload: Workload, inputs: Inputs, folder: Path) -> Attention:
    if name != CUDNN:
        return peers.contender(folder / "peers", name, row, inputs)
    if call := sdpa(SDPBackend.CUDNN_ATTENTION, inputs, workload.interface.mask):
        return call
    raise KernelError(f"torch's cuDNN backend refuses {row.label}")


def _spec_path(folder: Path, row: Row) -> Path:
    return folder / "specs" / f"{row.kernel}.yaml"


def _versions(folder: Path) -> dict[str, str]:
    cudnn = torch.backends.cudnn.version() or 0
    dsl = {entry.toolchain.dsl for entry in Bundle(folder / "bundle").entries().values()}
    return peers.versions(folder / "peers") | {
        CUDNN: f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
        "torch": str(torch.__version__),
        "CuTe DSL": ", ".join(sorted(dsl)),
    }
