"""The steps that compile and time. `prepare` needs no GPU, and `run` needs no DSL."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
from torch.nn.attention import SDPBackend

from benchmarks import peers
from benchmarks.features import COPY, Study
from benchmarks.grid import CUDNN, GEMM, OURS, Row
from benchmarks.results import Measurement, Results, Timing
from fmhagen.bench import timing
from fmhagen.bench.workload import Attention, Workload, ours, sdpa, torch_backends
from fmhagen.cli.compile import compile_all
from fmhagen.loading.sources import target_of, targets_of
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.loader import load_target
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.verify.inputs import Inputs

GEMM_SIZE = 8192
GEMM_FLOPS = 2 * GEMM_SIZE**3
ROWS_PER_GEMM = 8
COPY_BYTES = 2**30
GPU = torch.device("cuda")


def prepare(rows: Sequence[Row], studies: Sequence[Study], folder: Path) -> None:
    compile_specs(spec_paths(rows, studies, folder), folder)
    peers.prepare(rows, folder / "peers")


def compile_specs(specs: Mapping[str, Path], folder: Path) -> None:
    for text, path in specs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    if not compile_all(targets_of(map(str, specs.values())), Bundle(folder / "bundle")):
        raise KernelError("some of our kernels did not compile")


def check_prepared(specs: Mapping[str, Path]) -> None:
    if missing := [path for path in specs.values() if not path.exists()]:
        raise KernelError(f"there is no {missing[0]}: run the prepare step")


def run(rows: Sequence[Row], studies: Sequence[Study], folder: Path, results_path: Path) -> bool:
    """Time everything, saving the results after each step. Returns whether every contender was right."""
    check_prepared(specs := spec_paths(rows, studies, folder))
    kernels = {text: cast(Kernel, load_target(target_of(path), folder / "bundle")) for text, path in specs.items()}
    versions = peers.versions(folder / "peers") | own_versions(folder)
    results = Results(gpu=torch.cuda.get_device_name(), versions=versions, gemm_tflops=[], rows={})
    right = True
    # The studies go first, as the last row leaves the card hot.
    for steps in (_run_studies(studies, kernels, results), _run_rows(rows, kernels, results, folder)):
        for summary, misses in steps:
            results_path.write_text(results.model_dump_json(indent=2) + "\n")
            print(summary, *(f"\n  {name} is wrong: {found[0]}" for name, found in misses.items()), flush=True)
            right &= not misses
    return right


Progress = Iterator[tuple[str, dict[str, list[str]]]]


def _run_rows(rows: Sequence[Row], kernels: dict[str, Kernel], results: Results, folder: Path) -> Progress:
    gemm = gemm_contender()
    for index, row in enumerate(rows):
        if index % ROWS_PER_GEMM == 0:
            results.gemm_tflops.append(GEMM_FLOPS / timing.compare(gemm)[GEMM] / 1e12)
        # The GEMM takes turns with a row where it is the only yardstick, or where the card's state is not the usual.
        yardstick = gemm if row.sustained or not row.peers else {}
        results.rows[row.label] = measured = _measure_row(row, kernels[row.spec], folder, yardstick)
        yield row_summary(row, results), measured.misses


def gemm_contender() -> dict[str, timing.Contender]:
    a, b = torch.randn((2, GEMM_SIZE, GEMM_SIZE), dtype=torch.bfloat16, device=GPU)
    return {GEMM: lambda: a @ b}


def row_summary(row: Row, results: Results) -> str:
    measured = results.rows[row.label]
    speeds = ", ".join(f"{name} {speed:.0f}" for name, speed in measured.tflops.items())
    ratio = f", ratio {measured.ratio:.3f}" if measured.ratio else ""
    return f"{row.label}: {speeds}{ratio}, {results.share_of_gemm(row.label):.2f} of the GEMM"


def tflops_of(seconds: Mapping[str, float], workload: Workload) -> dict[str, float]:
    return {name: round((GEMM_FLOPS if name == GEMM else workload.flops) / t / 1e12, 1) for name, t in seconds.items()}


def _measure_row(row: Row, kernel: Kernel, folder: Path, yardstick: dict[str, timing.Contender]) -> Measurement:
    workload = Workload(kernel.interface, row.seq, row.batch, row.heads_q, row.heads_kv)
    inputs = workload.inputs(GPU)
    contenders = {OURS: ours(kernel, inputs)} | {name: _peer(name, row, workload, inputs, folder) for name in row.peers}
    check = workload.checker(inputs)
    misses = {name: found for name, contender in contenders.items() if (found := check(contender))}
    seconds = timing.compare({**contenders, **yardstick}, timing.SUSTAINED if row.sustained else timing.BURSTS)
    return Measurement(tflops=tflops_of(seconds, workload), misses=misses)


def _peer(name: str, row: Row, workload: Workload, inputs: Inputs, folder: Path) -> Attention:
    if name != CUDNN:
        return peers.contender(folder / "peers", name, row, inputs)
    if call := sdpa(SDPBackend.CUDNN_ATTENTION, inputs, workload.interface.mask):
        return call
    raise KernelError(f"torch's cuDNN backend refuses {row.label}")


def _run_studies(studies: Sequence[Study], kernels: dict[str, Kernel], results: Results) -> Progress:
    for study in studies:
        results.studies[study.label] = timings = _measure_study(study, kernels)
        figures = ", ".join(f"{name} {t.seconds * 1e6:.1f} us ({t.rate:.3g})" for name, t in timings.items())
        yield f"{study.label}: {figures}", {name: t.misses for name, t in timings.items() if t.misses}


def _measure_study(study: Study, kernels: dict[str, Kernel]) -> dict[str, Timing]:
    contenders: dict[str, timing.Contender] = {}
    work: dict[str, float] = {}
    misses: dict[str, list[str]] = {}
    for name, variant in study.variants.items():
        kernel = kernels[study.spec(name)]
        workload = Workload(kernel.interface, study.seq, study.batch, *study.heads, variant.ragged)
        inputs = workload.inputs(GPU)
        check = workload.checker(inputs)
        others = torch_backends(kernel.interface, inputs) if study.decode and not contenders else {}
        for entrant, call in ({name: ours(kernel, inputs)} | others).items():
            contenders[entrant], misses[entrant] = call, check(call)
            work[entrant] = workload.cache_bytes if study.decode else workload.flops
    if study.decode:
        source, copy = torch.randn((2, COPY_BYTES // 4), device=GPU)
        # An elementwise kernel: replayed from a graph, `copy_` runs a fifth slower, which would flatter us.
        contenders[COPY], misses[COPY], work[COPY] = lambda: torch.neg(source, out=copy), [], 2 * COPY_BYTES
    seconds = timing.compare(contenders, timing.DECODE if study.decode else timing.BURSTS)
    return {name: Timing(seconds=taken, work=work[name], misses=misses[name]) for name, taken in seconds.items()}


def spec_paths(rows: Sequence[Row], studies: Sequence[Study], folder: Path) -> dict[str, Path]:
    """Where the text of each spec goes, whichever others are chosen."""
    texts = {study.spec(variant): study.head_dim for study in studies for variant in study.variants}
    names = {text: f"d{head_dim}_{hashlib.sha256(text.encode()).hexdigest()[:6]}" for text, head_dim in texts.items()}
    names |= {row.spec: row.kernel for row in rows}
    return {text: folder / "specs" / f"{name}.yaml" for text, name in names.items()}


def own_versions(folder: Path) -> dict[str, str]:
    cudnn = torch.backends.cudnn.version() or 0
    dsl = {entry.toolchain.dsl for entry in Bundle(folder / "bundle").entries().values()}
    return {
        CUDNN: f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
        "torch": str(torch.__version__),
        "CuTe DSL": ", ".join(sorted(dsl)),
    }
