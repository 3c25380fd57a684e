"""What was found, as Markdown."""

from dataclasses import dataclass, field

from benchmarks.grid import CUDNN, FA4, FFPA, OURS
from fmhagen.workbench import markup

COLUMNS = (OURS, FA4, CUDNN, FFPA)


@dataclass(frozen=True)
class Verdict:
    passed: bool
    cases: int  # that passed
    output: str  # all that `verify` said but of those


@dataclass(frozen=True)
class Speeds:
    module: str
    shape: str
    unit: str
    rates: dict[str, float]
    problems: dict[str, str]

    @property
    def ratio(self) -> float | None:
        """Ours to the fastest peer's."""
        others = [rate for name, rate in self.rates.items() if name != OURS]
        return self.rates[OURS] / max(others) if others and OURS in self.rates else None


@dataclass
class Report:
    gpu: str
    versions: dict[str, str]
    emulated: bool
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    speeds: list[Speeds] = field(default_factory=list)

    @property
    def is_right(self) -> bool:
        passed = all(each.passed for each in self.verdicts.values())
        return passed and not any(OURS in each.problems for each in self.speeds)

    def markdown(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        warning = ["Our kernels were emulated on Hopper, so their speeds say nothing of Blackwell."] * self.emulated
        sections = [f"# fmhagen on an {self.gpu}", f"{versions}.", *warning, *self._verification(), *self._speed()]
        return "\n\n".join(sections) + "\n"

    def _verification(self) -> list[str]:
        rows = [(name, "passed" if v.passed else "FAILED", str(v.cases)) for name, v in self.verdicts.items()]
        failures = [f"```\n{each.output}\n```" for each in self.verdicts.values() if not each.passed]
        return ["## Verification", markup.table(("Spec", "`verify`", "Cases passed"), rows), *failures]

    def _speed(self) -> list[str]:
        rows = [
            (each.module, each.shape, each.unit, *(_cell(each, name) for name in COLUMNS), _ratio(each))
            for each in self.speeds
        ]
        problems = [
            f"- {s.module}, {s.shape}: {name}: {text}" for s in self.speeds for name, text in s.problems.items()
        ]
        method = "Only specs that passed are timed, in turn with the peers. The ratio is ours to the fastest peer's."
        table = markup.table(("Module", "Shape", "Unit", *COLUMNS, "Ratio"), rows)
        return ["## Speed", method, table, *["\n".join(problems)] * bool(problems)]


def _cell(speeds: Speeds, name: str) -> str:
    return f"{speeds.rates[name]:.4g}" if name in speeds.rates else "failed" if name in speeds.problems else ""


def _ratio(speeds: Speeds) -> str:
    return "" if speeds.ratio is None else f"{speeds.ratio:.2f}"
