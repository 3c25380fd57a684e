"""The examples in the manual. `pytest --update-goldens` rewrites those that are the product's own output."""

import itertools
import re
import statistics

import pytest

from benchmarks import report, weights
from benchmarks.grid import FA4, GRID
from benchmarks.masks import report as masks
from benchmarks.masks.results import Results as MaskResults
from benchmarks.masks.rows import SECTIONS as MASK_SECTIONS
from benchmarks.results import Results
from benchmarks.workloads import report as workloads
from benchmarks.workloads import sections
from benchmarks.workloads.case import TORCH
from fmhagen.codegen.check import plan_document
from fmhagen.codegen.emit.build import programs_in
from fmhagen.codegen.report.estimate import estimate
from fmhagen.codegen.report.explain import describe
from fmhagen.codegen.report.picture import svg
from fmhagen.codegen.spec.document import parse_document
from fmhagen.codegen.spec.errors import SpecError
from tests.support import ROOT

DOCS = ROOT / "docs"
RESULTS = ROOT / "benchmarks" / "h100.json"


def yaml_blocks(page):
    return re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)


def with_replaced(page, pattern, text):
    replaced, found = re.subn(pattern, lambda _: text, page.read_text())
    assert found == 1
    return replaced


def with_section(page, run, text):
    """From the comment that names the run's file to the next heading."""
    return with_replaced(page, rf"(?s)(?<={re.escape(run)}\. -->\n\n).*?(?=\n## )", text)


def test_every_whole_spec_in_the_manual_plans():
    pages = [ROOT / "README.md", *DOCS.glob("*.md")]
    specs = [(block, page.name) for page in pages for block in yaml_blocks(page) if block.startswith("arch:")]
    assert len([plan_document(parse_document(*spec)) for spec in specs]) >= 5


def test_the_tutorials_error(golden):
    page = DOCS / "tutorial.md"
    with pytest.raises(SpecError) as refused:
        plan_document(parse_document("".join(yaml_blocks(page)[:2]), "specs/local.yaml"))
    golden(page, with_replaced(page, r"specs/local\.yaml:\d[^`]*", f"{refused.value}\n"))


def test_the_ported_kernels_map(golden):
    page = DOCS / "porting.md"
    text = describe(plan_document(parse_document(*yaml_blocks(page), "specs/fa4.yaml")))
    golden(page, with_replaced(page, pattern := r"TMEM columns: .*\n( .*\n)+", re.search(pattern, text)[0]))


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {name}#{anchor}"


@pytest.fixture
def results():
    return Results.model_validate_json(RESULTS.read_text())


@pytest.mark.parametrize(
    ("name", "run", "markdown"),
    [("performance.md", "h100.json", report.markdown), ("workloads.md", "h100_workloads.json", workloads.markdown)],
)
def test_the_performance_tables(name, run, markdown, golden):
    page, results = DOCS / name, Results.model_validate_json(RESULTS.with_name(run).read_bytes())
    golden(page, with_section(page, run, markdown(results)))


@pytest.mark.parametrize(
    ("name", "run", "kind", "markdown"),
    [
        ("masks.md", "h100_masks.json", MaskResults, masks.markdown),
        ("performance.md", "h100_weights.json", weights.Results, weights.markdown),
    ],
)
def test_the_tables_of_features(name, run, kind, markdown, golden):
    page, results = DOCS / name, kind.model_validate_json(RESULTS.with_name(run).read_bytes())
    golden(page, with_section(page, run, markdown(results)))


def test_the_readmes_headlines(golden, results):
    page = ROOT / "README.md"
    backward = Results.model_validate_json(RESULTS.with_name("h100_backward.json").read_bytes())
    groups = [report.ratios_of(results, rows) for rows in report.GROUPS.values()]
    groups += [report.ratios_of(backward, rows) for rows in report.BACKWARD_GROUPS.values() if rows[0] in GRID]
    real = Results.model_validate_json(RESULTS.with_name("h100_workloads.json").read_bytes())
    headlines = [(sections.SHORT, TORCH), (sections.STEPS, FA4), (sections.STEPS, TORCH)]
    groups += [workloads.ratios_of(real, rows, peer) for rows, peer in headlines]
    masked = MaskResults.model_validate_json(RESULTS.with_name("h100_masks.json").read_bytes())
    for section, directions in [
        ("where", ["forward"]),
        ("where", ["backward"]),
        ("attn_mask", ["forward", "backward"]),
    ]:
        pairs = itertools.product(MASK_SECTIONS[section], directions)
        groups.append([masks.ratio_of(masked.rows[row.label], direction, row.peers) for row, direction in pairs])
    every_row = [*sections.SECTIONS["serving"], *sections.SECTIONS["short"]]
    groups.append([min(workloads.ratios_of(real, every_row, TORCH) + workloads.ratios_of(real, every_row, FA4))])
    figures = [f"| {statistics.geometric_mean(ratios):.3f}x | {min(ratios):.3f}x |" for ratios in groups]
    pattern = r"\| [\d.]+x \| [\d.]+x \|"
    assert len(re.findall(pattern, page.read_text())) == len(figures)
    golden(page, re.sub(pattern, lambda _: figures.pop(0), page.read_text()))


def test_the_chart_shows_the_published_run(results, tmp_path):
    """By its labels, since the drawing's bytes change with matplotlib."""
    report.chart(results, tmp_path / "chart.svg")
    drawn, published = (
        re.findall(r">([^<>]+)</text>", path.read_text())
        for path in (tmp_path / "chart.svg", RESULTS.with_suffix(".svg"))
    )
    assert len(drawn) > len(GRID)
    assert published == drawn, "run `python -m benchmarks report --results benchmarks/h100.json`"


def estimate_row(results, rows):
    step = estimate(plan_document(parse_document(rows[0].spec, "spec.yaml")).main)
    errors = [f"{step.share_of_peak / results.share_of_gemm(row.label) - 1:+.0%}" for row in rows]
    return [rows[0].label.rpartition(" ")[0], " and ".join(step.bounds), f"{step.share_of_peak:.0%}", *errors]


def test_the_estimates_error(golden, results):
    page = DOCS / "workbench.md"
    heading = [f"Kernel on the {results.gpu}", "Bound by", "Share of peak", "Error at 1k", "4k", "16k"]
    rows = [estimate_row(results, list(rows)) for _, rows in itertools.groupby(GRID, lambda row: row.kernel)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])
    golden(page, with_replaced(page, r"\| Kernel on the .*(\n\|.*)*", table))


def test_the_picture(golden):
    golden(DOCS / "plan.svg", svg(programs_in(ROOT / "specs" / "hd128_causal_sm100.yaml"), "hd128_causal_sm100"))
