"""What one run measured, as it is stored in JSON."""

import statistics
from typing import Literal

import pydantic

from benchmarks.grid import GEMM, OURS
from fmhagen.runtime.interface import Direction


class Measurement(pydantic.BaseModel):
    tflops: dict[str, float]  # by contender
    misses: dict[str, list[str]]  # of each contender whose result was wrong
    errors: dict[str, str] = {}  # of each peer that could not run

    @property
    def ratio(self) -> float | None:
        """Our speed over that of the fastest peer, which is unknown if one could not run."""
        peers = [speed for name, speed in self.tflops.items() if name not in (OURS, GEMM)]
        return self.tflops[OURS] / max(peers) if peers and not self.errors else None


class Timing(pydantic.BaseModel):
    """One contender of a study."""

    seconds: float
    work: float  # floating-point operations, or bytes for decode
    misses: list[str]

    @property
    def rate(self) -> float:
        """TFLOP/s or TB/s."""
        return self.work / self.seconds / 1e12


class Results(pydantic.BaseModel):
    format: Literal[1] = 1
    direction: Direction = "forward"
    gpu: str
    versions: dict[str, str]
    gemm_tflops: list[float]  # timed now and then between the rows
    rows: dict[str, Measurement]  # by label
    studies: dict[str, dict[str, Timing]] = {}  # by label, then by contender
    failures: dict[str, str] = {}  # why a row or a study has no figures, by label

    def share_of_gemm(self, label: str) -> float:
        """Against the GEMM that took turns with this row if there was one, and otherwise the run's median."""
        tflops = self.rows[label].tflops
        return tflops[OURS] / (tflops.get(GEMM) or statistics.median(self.gemm_tflops))
