"""A run's results as Markdown, with tables for each section. A wrong result's time counts in no ratio."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.grid import CUDNN, FA4, OURS
from benchmarks.report import flagged, markdown_table, versions_of
from benchmarks.results import Results, Timing
from benchmarks.workloads import sections
from benchmarks.workloads.case import HELD, HELD_SMS, TORCH, Row

MOST_GROWTH = 1.07  # in work, between two sizes that count as neighbours


class Jump(NamedTuple):
    """From one size of a sweep to the next."""

    sweep: str
    sizes: tuple[str, str]
    time: float  # the ratio of the larger's to the smaller's
    work: float

    def __str__(self) -> str:
        return f"{self.sweep}: {self.sizes[0]} to {self.sizes[1]}"


def markdown(results: Results) -> str:
    lines = [f"Microseconds from CUDA graphs on an {results.gpu}. {versions_of(results)}."]
    lines += ["", "Against a peer, a ratio is its time over ours."]
    for section, (title, render) in _RENDERERS.items():
        if _measured(results, sections.SECTIONS[section]):
            lines += ["", f"### {title}", *render(results)]
    if results.failures:
        lines += ["", "### Failures", "", *(f"- {label}: {cause}" for label, cause in results.failures.items())]
    return "\n".join(lines) + "\n"


def ratios_of(results: Results, rows: Sequence[Row], peer: str) -> list[float]:
    """The peer's time over ours, in each row where both are right."""
    return [ratio for row in rows if (ratio := _ratio(results, row, peer, OURS))]


def jumps_of(results: Results, sweep: str) -> Iterator[Jump]:
    for row in sections.SWEEPS[sweep]:
        for (small, before), (large, after) in itertools.pairwise(row.cases.items()):
            if (ratio := _ratio(results, row, large, small)) and (work := after.growth_from(before)) <= MOST_GROWTH:
                yield Jump(sweep, (small, large), ratio, work)


def _serving(results: Results) -> list[str]:
    lines = ["", *(_summary(results, sections.STEPS, peer, "steps") for peer in (TORCH, FA4))]
    lines += _against(results, "Step", sections.STEPS, (FA4, TORCH))
    return lines + _against(results, "Further step", sections.FURTHER_STEPS, (FA4, TORCH))


def _short(results: Results) -> list[str]:
    lines = ["", _summary(results, sections.SHORT, TORCH, "shapes")]
    lines += _against(results, "Shape", sections.SHORT, (TORCH,))
    return lines + _against(results, "Further shape", sections.FURTHER_SHORT, (TORCH,))


def _sweeps(results: Results) -> list[str]:
    by_sweep = {sweep: list(jumps_of(results, sweep)) for sweep in sections.SWEEPS}
    lines = []
    if jumps := [jump for each in by_sweep.values() for jump in each]:
        raw, net = max(jumps, key=lambda jump: jump.time), max(jumps, key=lambda jump: jump.time / jump.work)
        least = min(jumps, key=lambda jump: jump.time)
        lines += ["", f"Over {len(jumps)} pairs of neighbours whose work differs by at most {MOST_GROWTH - 1:.0%}:", ""]
        lines.append(f"- The largest jump in time is {raw.time:.3f} ({raw}).")
        lines.append(f"- Divided by the growth in work, the largest is {net.time / net.work:.3f} ({net}).")
        lines.append(f"- The least ratio of times is {least.time:.3f} ({least}).")

    def times(row: Row) -> str:
        return ", ".join(f"{size}: {_time(results, row, size)}" for size in row.cases)

    table = [
        {
            "Sweep": sweep,
            "Size: time": "; ".join(map(times, rows)),
            "Largest jump": _figure(max((jump.time for jump in by_sweep[sweep]), default=None)),
            "Divided by the work's": _figure(max((jump.time / jump.work for jump in by_sweep[sweep]), default=None)),
        }
        for sweep in sections.SWEEPS
        if (rows := _measured(results, sections.SWEEPS[sweep]))
    ]
    return lines + markdown_table(table, texts=2)


def _shared(results: Results) -> list[str]:
    def cells(row: Row, name: str) -> dict[str, str]:
        return {
            f"{name}, alone": _time(results, row, name),
            f"{name}, {HELD_SMS} SMs held": _time(results, row, name + HELD),
            f"{name}, slowdown": _figure(_ratio(results, row, name + HELD, name)),
        }

    rows = _measured(results, sections.SHARED)
    return markdown_table([{"Call": row.label, **cells(row, OURS), **cells(row, CUDNN)} for row in rows])


def _features(results: Results) -> list[str]:
    costs = [
        {
            "Feature": row.label,
            "With": _time(results, row, "with"),
            "Without": _time(results, row, "without"),
            "Ratio of times": _figure(_ratio(results, row, "with", "without")),
        }
        for row in _measured(results, sections.COSTS)
    ]
    return markdown_table(costs) + _against(results, "Inputs", sections.SPREADS, (FA4, CUDNN))


_RENDERERS: dict[str, tuple[str, Callable[[Results], list[str]]]] = {
    "serving": ("Serving steps", _serving),
    "short": ("Short sequences", _short),
    "sweeps": ("Neighbouring sizes", _sweeps),
    "shared": ("A shared GPU", _shared),
    "features": ("Features and inputs", _features),
}


def _summary(results: Results, rows: Sequence[Row], peer: str, noun: str) -> str:
    if not (ratios := ratios_of(results, rows, peer)):
        return f"- Against {peer}: no figures."
    figures = f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}"
    return f"- Against {peer}: {figures}, over {len(ratios)} of {len(rows)} {noun}."


def _against(results: Results, heading: str, rows: Sequence[Row], peers: Sequence[str]) -> list[str]:
    table = [
        {
            heading: row.label,
            **{name: _time(results, row, name) for name in (OURS, *peers)},
            **{f"Ratio to {peer}": _figure(_ratio(results, row, peer, OURS)) for peer in peers},
        }
        for row in _measured(results, rows)
    ]
    return markdown_table(table)


def _measured(results: Results, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.label in results.studies]


def _find(results: Results, row: Row, name: str) -> tuple[Timing | None, str]:
    """A contender's timing, and the note in brackets after its name."""
    for full_name, timing in results.studies.get(row.label, {}).items():
        if full_name.partition(" (")[0] == name:
            return timing, full_name.removeprefix(name)
    return None, ""


def _time(results: Results, row: Row, name: str) -> str:
    timing, note = _find(results, row, name)
    if timing is None:
        return "failed" if f"{row.label}: {name}" in results.failures else ""
    micros = timing.seconds * 1e6
    return flagged(f"{micros:.{int(micros < 100)}f}{note}", bool(timing.misses))


def _ratio(results: Results, row: Row, over: str, under: str) -> float | None:
    (top, _), (bottom, _) = _find(results, row, over), _find(results, row, under)
    return top.seconds / bottom.seconds if top and bottom and not (top.misses or bottom.misses) else None


def _figure(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"
