"""A run's results as Markdown tables and an SVG chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.features import COPY, STUDIES
from benchmarks.grid import CUDNN, DETERMINISTIC, EXTRAS, FA4, FFPA, GRID, HEAD_DIMS, OURS, Row
from benchmarks.results import Results, Timing

COLOURS = {OURS: "#0072b2", FA4: "#e69f00", CUDNN: "#009e73", FFPA: "#cc79a7"}  # told apart with colour blindness too
GROUPS = {
    "Up to d256, against the faster of FlashAttention-4 and cuDNN": [row for row in GRID if FA4 in row.peers],
    "d512, against FFPA": [row for row in GRID if FFPA in row.peers],
}
BACKWARD_GROUPS = {
    ("d64 and d128", "the faster of FlashAttention-4 and cuDNN"): [row for row in GRID if row.head_dim <= 128],
    ("d256", "the faster of FlashAttention-4 and cuDNN"): [row for row in GRID if row.head_dim == 256],
    ("d512", FFPA): [row for row in GRID if row.head_dim == 512],
    ("d64 to d256, deterministic", "FlashAttention-4, deterministic"): DETERMINISTIC,
}


def markdown(results: Results) -> str:
    gemm = f", where a cuBLAS GEMM gave {statistics.median(results.gemm_tflops):.0f}" if results.gemm_tflops else ""
    lines = [f"TFLOP/s on an {results.gpu}{gemm}. {versions_of(results)}."]
    lines += _forward_summary(results) if results.direction == "forward" else _backward_summary(results)
    for rows in (*GROUPS.values(), DETERMINISTIC, EXTRAS):
        lines += _table(results, _measured(results, rows))
    studies = [study for study in STUDIES if study.label in results.studies]
    lines += markdown_table([_cost(s.label, results.studies[s.label]) for s in studies if not s.decode])
    lines += markdown_table([_decode(s.label, results.studies[s.label]) for s in studies if s.decode])
    if results.failures:
        lines += ["", *(f"- {label} has no figures: {cause}" for label, cause in results.failures.items())]
    return "\n".join(lines) + "\n"


def versions_of(results: Results) -> str:
    return ", ".join(f"{name} {version}" for name, version in results.versions.items())


def _forward_summary(results: Results) -> list[str]:
    lines = [""]
    for title, rows in GROUPS.items():
        if ratios := ratios_of(results, rows):
            summary = f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}"
            lines.append(f"- {title}: {summary}, over {len(ratios)} of {len(rows)} shapes.")
    return lines


def _backward_summary(results: Results) -> list[str]:
    table = [
        {
            "Backward": shapes,
            "Against": peers,
            "Geometric mean": f"{statistics.geometric_mean(ratios):.3f}",
            "Lowest": f"{min(ratios):.3f}",
            "Shapes": f"{len(ratios)} of {len(rows)}",
        }
        for (shapes, peers), rows in BACKWARD_GROUPS.items()
        if (ratios := ratios_of(results, rows))
    ]
    return markdown_table(table, texts=2)


def ratios_of(results: Results, rows: Sequence[Row]) -> list[float]:
    return [ratio for row in _measured(results, rows) if (ratio := results.rows[row.label].ratio)]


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
            speeds = [results.rows[row.label].tflops.get(name, 0) for name in names]
            bars = axes.bar(offsets, speeds, width, color=[COLOURS[name] for name in names])
            axes.bar_label(bars, fmt="%.0f", fontsize=6.5, padding=1)
        axes.axhline(statistics.median(results.gemm_tflops), color="grey", linestyle="--", linewidth=0.8)
        axes.set_xticks(range(len(rows)), ["\n".join(row.label.split()[1:]) for row in rows])
        axes.set_title(f"head_dim {head_dim}", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("TFLOP/s", fontsize=11)
    title = f"Attention {results.direction} in bf16 on an {results.gpu}; the dashed line is a cuBLAS GEMM"
    figure.suptitle(title, fontsize=12)
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fmhagen"}):  # the same results give the same bytes
        figure.savefig(path, metadata={"Date": None})


def _measured(results: Results, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.label in results.rows]


def _table(results: Results, rows: Sequence[Row]) -> list[str]:
    names = [OURS, *dict.fromkeys(peer for row in rows for peer in row.peers)]

    def cells(row: Row) -> dict[str, str]:
        measured = results.rows[row.label]
        speeds = {name: flagged(f"{speed:.0f}", name in measured.misses) for name, speed in measured.tflops.items()}
        return {
            "Shape": row.label,
            **{name: "failed" if name in measured.errors else speeds.get(name, "") for name in names},
            "Ratio": f"{measured.ratio:.2f}" if measured.ratio else "",
            "Share of GEMM": f"{results.share_of_gemm(row.label):.2f}",
        }

    return markdown_table([cells(row) for row in rows])


def _cost(label: str, timings: dict[str, Timing]) -> dict[str, str]:
    feature, plain = timings["with"], timings["without"]
    return {
        "Feature": label,
        "With": flagged(f"{feature.rate:.0f}", bool(feature.misses)),
        "Without": flagged(f"{plain.rate:.0f}", bool(plain.misses)),
        "Ratio of rates": f"{feature.rate / plain.rate:.3f}",
        "Ratio of times": f"{feature.seconds / plain.seconds:.3f}",
    }


def _decode(label: str, timings: dict[str, Timing]) -> dict[str, str]:
    rates = {name: flagged(f"{timing.rate:.2f}", bool(timing.misses)) for name, timing in timings.items()}
    backends = dict(timings)
    padded, paged, copy = (backends.pop(name) for name in ("padded", "pages of 16", COPY))
    best = max(backends, key=lambda name: backends[name].rate, default=None)
    return {
        "Decode, TB/s": label.removeprefix("decode, "),
        "Cache, MB": f"{padded.work / 1e6:.0f}",
        OURS: rates["padded"],
        "Best of torch": f"{rates[best]} ({best})" if best else "all refuse",
        "Ratio": f"{padded.rate / backends[best].rate:.2f}" if best else "",
        "Copy": rates[COPY],
        "Share of copy": f"{padded.rate / copy.rate:.2f}",
        "Pages of 16": rates["pages of 16"],
        "Their cost": f"{paged.seconds / padded.seconds - 1:+.1%}",
    }


def flagged(figure: str, wrong: bool) -> str:
    return f"{figure} (wrong)" if wrong else figure


def markdown_table(rows: Sequence[dict[str, str]], texts: int = 1) -> list[str]:
    """After `texts` columns come the figures."""
    if not rows:
        return []
    table = [list(rows[0]), ["---"] * texts + ["--:"] * (len(rows[0]) - texts), *(list(row.values()) for row in rows)]
    return ["", *(f"| {' | '.join(cells)} |" for cells in table)]
