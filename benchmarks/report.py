"""A run's results as Markdown tables and an SVG chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.grid import CUDNN, EXTRAS, FA4, FFPA, GRID, HEAD_DIMS, OURS, Row
from benchmarks.results import Results

COLOURS = {OURS: "#0072b2", FA4: "#e69f00", CUDNN: "#009e73", FFPA: "#cc79a7"}  # told apart with colour blindness too
GROUPS = {
    "Up to d256, against the faster of FlashAttention-4 and cuDNN": [row for row in GRID if FA4 in row.peers],
    "d512, against FFPA": [row for row in GRID if FFPA in row.peers],
}


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    gemm = statistics.median(results.gemm_tflops)
    lines = [f"TFLOP/s on an {results.gpu}, where a cuBLAS GEMM gave {gemm:.0f}. {versions}.", ""]
    for title, rows in GROUPS.items():
        ratios = [ratio for row in _measured(results, rows) if (ratio := results.rows[row.label].ratio)]
        if ratios:
            summary = f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}"
            lines.append(f"- {title}: {summary}, over {len(ratios)} of {len(rows)} shapes.")
    for rows in (*GROUPS.values(), EXTRAS):
        lines += _table(results, _measured(results, rows))
    return "\n".join(lines) + "\n"


def chart(results: Results, path: Path) -> None:
    """The grid, with a panel for each head dim."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, head_dim in zip(figure.subplots(2, 2, sharey=True).flat, HEAD_DIMS, strict=True):
        rows = _measured(results, [row for row in GRID if row.head_dim == head_dim])
        for place, row in enumerate(rows):
            names = (OURS, *row.peers)
            width = 0.84 / len(names)
            offsets = [place + (index - (len(names) - 1) / 2) * width for index in range(len(names))]
            speeds = [results.rows[row.label].tflops[name] for name in names]
            bars = axes.bar(offsets, speeds, width, color=[COLOURS[name] for name in names])
            axes.bar_label(bars, fmt="%.0f", fontsize=6.5, padding=1)
        axes.axhline(statistics.median(results.gemm_tflops), color="grey", linestyle="--", linewidth=0.8)
        axes.set_xticks(range(len(rows)), ["\n".join(row.label.split()[1:]) for row in rows])
        axes.set_title(f"head_dim {head_dim}", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("TFLOP/s", fontsize=11)
    figure.suptitle(f"Attention forward in bf16 on an {results.gpu}; the dashed line is a cuBLAS GEMM", fontsize=12)
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fmhagen"}):  # the same results give the same bytes
        figure.savefig(path, metadata={"Date": None})


def _measured(results: Results, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.label in results.rows]


def _table(results: Results, rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    names = [OURS, *dict.fromkeys(peer for row in rows for peer in row.peers)]
    table = [["Shape", *names, "Ratio", "Share of GEMM"], ["---", *["--:"] * (len(names) + 2)]]
    for row in rows:
        measured = results.rows[row.label]
        speeds = {
            name: f"{speed:.0f}" + " (wrong)" * (name in measured.misses) for name, speed in measured.tflops.items()
        }
        ratio = f"{measured.ratio:.2f}" if measured.ratio else ""
        share = f"{results.share_of_gemm(row.label):.2f}"
        table.append([row.label, *(speeds.get(name, "") for name in names), ratio, share])
    return ["", *(f"| {' | '.join(cells)} |" for cells in table)]
