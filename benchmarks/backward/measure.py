"""The steps that compile and time the backward pass. `prepare` needs no GPU, and `run` needs no DSL."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch.nn.attention import SDPBackend

from benchmarks import measure
from benchmarks.backward import peers, shelter
from benchmarks.features import Study
from benchmarks.grid import CUDNN, GEMM, OURS, Row
from benchmarks.results import Measurement, Results, Timing
from fmhagen.bench import timing
from fmhagen.bench.gradients import differences
from fmhagen.bench.workload import Backward, Workload, backward_of, sdpa_backward
from fmhagen.loading.sources import targets_of
from fmhagen.runtime.call.backward import BackwardKernel
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.tensors import Tensors
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.loader import load_target
from fmhagen.verify.inputs import Inputs

BACKWARD = "backward: true\n"
ROWS_PER_GEMM = 16
FEWER_ROUNDS = replace(timing.BURSTS, rounds=3)  # for the deterministic rows


def prepare(rows: Sequence[Row], studies: Sequence[Study], folder: Path) -> None:
    measure.compile_specs(_spec_paths(rows, studies, folder), folder)
    peers.prepare(rows, folder / "peers")


def run(rows: Sequence[Row], studies: Sequence[Study], folder: Path, results_path: Path) -> bool:
    """Time everything, saving the results after each step. Returns whether every contender ran and was right."""
    measure.check_prepared(specs := _spec_paths(rows, studies, folder))
    bench = _Bench(specs, folder)
    # The studies go first, as the last row leaves the card hot.
    steps = {study.label: functools.partial(bench.study, study) for study in studies}
    steps |= {row.label: functools.partial(bench.row, row) for row in rows}
    results = shelter.run(steps, bench.start, results_path)
    wrong_study = any(each.misses for timings in results.studies.values() for each in timings.values())
    return not (results.failures or wrong_study or any(row.misses or row.errors for row in results.rows.values()))


def _spec_paths(rows: Sequence[Row], studies: Sequence[Study], folder: Path) -> dict[str, Path]:
    paths = measure.spec_paths(rows, studies, folder)
    return {text + BACKWARD: path.parent / "backward" / path.name for text, path in paths.items()}


class _Entry(NamedTuple):
    """Our part in one row."""

    workload: Workload
    inputs: Inputs
    given: Tensors
    call: Backward
    misses: list[str]


@dataclass
class _Bench:
    specs: dict[str, Path]
    folder: Path

    def start(self) -> Results:
        versions = peers.versions(self.folder / "peers") | measure.own_versions(self.folder)
        return Results(
            direction="backward", gpu=torch.cuda.get_device_name(), versions=versions, gemm_tflops=[], rows={}
        )

    def row(self, row: Row, results: Results) -> str:
        """Our gradients are held to float64 at two corners, and each peer's to ours everywhere."""
        ours = self._enter(row.spec, row.seq, row.batch, (row.heads_q, row.heads_kv), row.deterministic)
        contenders, misses, errors = {OURS: ours.call}, {OURS: ours.misses}, {}
        gradients = ours.call()
        for name in row.peers:
            try:
                call = self._peer(name, row, ours)
                found = [miss for key, theirs in call().items() for miss in differences(key, theirs, gradients[key])]
            except Exception as error:
                errors[name] = shelter.described(error)
                print(f"{row.label}: {name} failed: {errors[name]}", flush=True)
            else:
                contenders[name], misses[name] = call, [f"against ours, {miss}" for miss in found]
        if len(results.gemm_tflops) * ROWS_PER_GEMM <= len(results.rows):
            results.gemm_tflops.append(measure.GEMM_FLOPS / timing.compare(measure.gemm_contender())[GEMM] / 1e12)
        yardstick = measure.gemm_contender() if row.sustained or not row.peers else {}
        method = timing.SUSTAINED if row.sustained else FEWER_ROUNDS if row.deterministic else timing.BURSTS
        tflops = measure.tflops_of(timing.compare({**contenders, **yardstick}, method), ours.workload)
        misses = {name: found for name, found in misses.items() if found}
        results.rows[row.label] = Measurement(tflops=tflops, misses=misses, errors=errors)
        return measure.row_summary(row, results) + _wrong(misses)

    def study(self, study: Study, results: Results) -> str:
        entries = {name: self._enter(study.spec(name), study.seq, study.batch, study.heads) for name in study.variants}
        seconds = timing.compare({name: entry.call for name, entry in entries.items()})
        results.studies[study.label] = {
            name: Timing(seconds=seconds[name], work=entry.workload.flops, misses=entry.misses)
            for name, entry in entries.items()
        }
        summary = f"{study.label}: {seconds['with'] / seconds['without']:.3f} of the time"
        return summary + _wrong({name: entry.misses for name, entry in entries.items()})

    def _enter(self, spec: str, seq: int, batch: int, heads: tuple[int, int], deterministic: bool = False) -> _Entry:
        forward, backward = _load(self.specs[spec + BACKWARD], self.folder / "bundle")
        inputs = Workload(forward.interface, seq, batch, *heads).inputs(measure.GPU)  # only it knows where V is K
        workload = Workload(backward.interface, seq, batch, *heads)
        given = workload.backward_inputs(inputs, forward)
        call = backward_of(backward, given, deterministic)
        return _Entry(workload, inputs, given, call, workload.backward_checker(inputs, given)(call))

    def _peer(self, name: str, row: Row, ours: _Entry) -> Backward:
        if name != CUDNN:
            return peers.contender(self.folder / "peers", name, row, ours.given)
        mask = ours.workload.interface.mask
        if call := sdpa_backward(SDPBackend.CUDNN_ATTENTION, ours.inputs, mask, ours.given["d_out"]):
            return call
        raise KernelError(f"torch's cuDNN backend refuses {row.label}")


@functools.cache
def _load(spec: Path, bundle: Path) -> tuple[Kernel, BackwardKernel]:
    forward, backward = (load_target(target, bundle) for target in targets_of([str(spec)]))
    return cast(Kernel, forward), cast(BackwardKernel, backward)


def _wrong(misses: dict[str, list[str]]) -> str:
    return "".join(f"\n  {name} is wrong: {found[0]}" for name, found in misses.items() if found)
