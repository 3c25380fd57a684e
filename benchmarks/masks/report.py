"""A run's results as Markdown, with a table for each section and direction. A wrong result counts in no ratio."""

from collections.abc import Sequence

from benchmarks.grid import OURS
from benchmarks.masks.results import Figure, Measured, Results
from benchmarks.masks.rows import SECTIONS, Row
from benchmarks.report import flagged, markdown_table

TITLES = {
    "packed": "Packed documents through `where`, beside the ragged kernel (d128, causal)",
    "where": "Conditions beside compiled FlexAttention, whose block mask is prebuilt (batch 4, 8k tokens)",
    "indices": "2,048 chosen keys for each query, at 64 heads, beside a cuBLAS GEMM",
    "attn_mask": "`attn_mask` beside torch's fused backends (batch 4, 4k tokens)",
}


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines = [f"TFLOP/s over the visible pairs, on an {results.gpu}. {versions}."]
    lines += ["", "Our time includes finding the tiles. A ratio is our speed over the fastest peer's."]
    for section, title in TITLES.items():
        if rows := [row for row in SECTIONS[section] if row.label in results.rows]:
            lines += ["", f"### {title}"]
            for direction in ("forward", "backward"):
                lines += _table(results, rows, direction, scratch=section == "packed")
    return "\n".join(lines + failures_in(results)) + "\n"


def failures_in(results: Results) -> list[str]:
    failures = [f"- {label}: {note}" for label, each in results.rows.items() for note in notes_on(each)]
    return ["", "### Failures", "", *failures] if failures else []


def summary(label: str, measured: Measured) -> str:
    """Of one row, as it comes."""
    parts = [
        f"{direction} " + ", ".join(f"{name} {_cell(figure)}" for name, figure in figures.items())
        for direction, figures in measured.figures.items()
    ]
    parts += [f"{name} is off by {errors[0]:.2%}" for name, errors in measured.errors.items()]
    return "\n  ".join([f"{label}: {'; '.join(parts) or 'no figures'}", *notes_on(measured)])


def notes_on(measured: Measured) -> list[str]:
    wrong = [
        f"{name}, {direction} is wrong: {figure.misses[0]}"
        for direction, figures in measured.figures.items()
        for name, figure in figures.items()
        if figure.misses
    ]
    return [*(f"{name} failed: {cause}" for name, cause in measured.failures.items()), *wrong]


def ratio_of(measured: Measured, direction: str, peers: Sequence[str]) -> float | None:
    """Unknown if one of the peers failed, as it might have been the fastest."""
    rates = {name: each.rate for name, each in measured.figures.get(direction, {}).items() if not each.misses}
    others = [rates[name] for name in peers if name in rates]
    failed = any(f"{name}, {direction}" in measured.failures for name in peers)
    return rates[OURS] / max(others) if OURS in rates and others and not failed else None


def _table(results: Results, rows: Sequence[Row], direction: str, scratch: bool) -> list[str]:
    table = []
    for row in rows:
        measured = results.rows[row.label]
        if not (figures := measured.figures.get(direction)):
            continue
        cells = {
            direction.capitalize(): row.label,
            "ms": f"{figures[OURS].seconds * 1e3:.3f}" if OURS in figures else "-",
        }
        cells |= {name: _cell(figures.get(name)) for name in (OURS, *row.peers)}
        cells["Ratio"] = _ratio(ratio_of(measured, direction, row.peers))
        if scratch:
            peak = figures[OURS].scratch_bytes if OURS in figures else None
            cells["Peak scratch, MB"] = "-" if peak is None else f"{peak / 1e6:.1f}"
        table.append(cells)
    return markdown_table(table)


def _cell(figure: Figure | None) -> str:
    return flagged(f"{figure.rate:.0f}{' (no graph)' * (not figure.graphed)}", bool(figure.misses)) if figure else "-"


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}" if ratio else "-"
