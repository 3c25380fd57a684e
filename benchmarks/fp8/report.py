"""A run's results as Markdown, with a table for each section. A wrong result counts in no ratio."""

from benchmarks.fp8.rows import BF16, CACHE, PEERS, SECTIONS, Row
from benchmarks.masks.report import failures_in
from benchmarks.masks.results import Figure, Measured, Results
from benchmarks.report import markdown_table

TITLES = {
    "decode": "Decode from an FP8 cache: 64 sequences, pages of 16. Microseconds, and in brackets the time over bf16's",
    "prefill": "Causal prefill from an FP8 cache. Microseconds, and in brackets the time over bf16's",
    "throughout": "FP8 throughout, at 32k tokens a batch. TFLOP/s, and in brackets the speed over our bf16's",
    "errors": "Relative L2 error, in percent: on the original inputs, and in brackets on the dequantised ones",
}


def markdown(results: Results) -> str:
    lines = [f"On an {results.gpu}. {', '.join(f'{name} {version}' for name, version in results.versions.items())}."]
    for section, title in TITLES.items():
        rows = [row for row in SECTIONS[section] if row.label in results.rows]
        table = [line for row in rows for line in _lines(row, results.rows[row.label])]
        lines += ["", f"{title}:", *markdown_table(table)] if table else []
    return "\n".join(lines + failures_in(results)) + "\n"


def _lines(row: Row, measured: Measured) -> list[dict[str, str]]:
    """Each further way of storing a cache has a line of its own."""
    if row.values:
        errors = {name: f"{first * 100:.2f} ({second * 100:.2f})" for name, (first, second) in measured.errors.items()}
        return [{"Inputs": row.label} | {name: errors.get(name, "-") for name in (*row.ours, *PEERS)}]
    figures = measured.figures.get("forward", {})

    def cell(name: str) -> str:
        return _cell(figures.get(name), None if name == BF16 else figures.get(BF16), as_rate=row.has_peers)

    if row.has_peers:
        return [{"Shape": row.label} | {name: cell(name) for name in (*row.ours, *PEERS)}]
    labels = {name: row.label if name == CACHE else f"{row.label}, {name}" for name in row.ours if name != BF16}
    return [{"Shape": label, BF16: cell(BF16), "FP8": cell(name)} for name, label in labels.items()]


def _cell(figure: Figure | None, base: Figure | None, as_rate: bool) -> str:
    def value(each: Figure) -> float:
        return each.rate if as_rate else each.seconds * 1e6

    if not figure or figure.misses:
        return "wrong" if figure else "-"
    return f"{value(figure):,.0f}" + (f" ({value(figure) / value(base):.2f})" if base and not base.misses else "")
