"""One model type, with eager attention and with fmhagen."""

import enum
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fmhagen
from tools.sweep_transformers import configs, models
from tools.sweep_transformers.cases import Case, cases_of
from tools.sweep_transformers.stand_in import StandIn

TOLERANCE = 2e-4  # of the relative L2 error in fp32
# A config that has one of these off is also tried with it on.
FLAGS = ("use_bidirectional_attention", "use_sliding_window", "add_cross_attention", "use_relative_position_bias")


class Outcome(enum.Enum):
    """A model type has the last of these that any of its cases has."""

    UNBUILT = "could not be built, or eager fails"
    BLIND = "a wrong mask would not show"
    UNUSED = "same as eager, and never calls fmhagen"
    SAME = "same as eager"
    REFUSED = "refused with a cause"
    OBSCURE = "OBSCURE ERROR"
    WRONG = "WRONG"


class Finding(NamedTuple):
    outcome: Outcome
    case: str
    detail: str = ""


def worst(findings: list[Finding]) -> Finding:
    return max(findings, key=lambda finding: list(Outcome).index(finding.outcome))


def findings_of(model_type: str, at_stake: Callable[[Outcome], object] = lambda _: None) -> Iterator[Finding]:
    """`at_stake` hears what a crash or a hang would mean from then on."""
    fmhagen.register_transformers()
    try:
        classes, default = models.classes_of(model_type), transformers.CONFIG_MAPPING[model_type]().to_dict()
    except Exception as error:
        yield Finding(Outcome.UNBUILT, model_type, _describe(error))
        return
    if not classes:
        yield Finding(Outcome.UNBUILT, model_type, "no model has this config")
    for model_class in classes:
        decoder = model_class.can_generate() and "is_decoder" in default and not default.get("is_encoder_decoder")
        own = default | {"is_decoder": True} if decoder else default
        for flags in (
            {},
            *({flag: True} for flag in FLAGS if default.get(flag) is False and model_class is classes[0]),
        ):
            label = " ".join((model_class.__name__, *flags))
            for finding in _findings(model_class, transformers.CONFIG_MAPPING[model_type], own | flags, at_stake):
                yield finding._replace(case=f"{label}: {finding.case}")


def _findings(
    model_class: Any, config_class: Any, default: configs.Values, at_stake: Callable[[Outcome], object]
) -> Iterator[Finding]:
    at_stake(Outcome.UNBUILT)
    failures: list[str] = []
    for values in configs.candidates(default):
        try:
            config = config_class.from_dict(values)
            models.check_size(model_class, config)
            expected = _eager_results(models.build(model_class, config, "eager"))
        except Exception as error:
            failures.append(_describe(error))
            continue
        at_stake(Outcome.OBSCURE)
        yield from compare(model_class, config, expected)
        return
    yield Finding(Outcome.UNBUILT, "build", failures[0])


@torch.no_grad()
def _eager_results(model: Any) -> list[tuple[Case, list[Tensor]]]:
    expected, errors = [], []
    for case in cases_of(model):
        try:
            if (results := case.run(model)) and not any(each.isnan().any() for each in results):
                expected.append((case, results))
        except Exception as error:
            errors.append(error)
    if not expected:
        raise errors[0] if errors else ValueError("no inputs are known to give it a result")
    return expected


@torch.no_grad()
def compare(model_class: Any, config: Any, expected: list[tuple[Case, list[Tensor]]]) -> list[Finding]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = models.build(model_class, config, "fmhagen")
    except Exception as error:
        return [_failure("build", error)]
    warned = any("fmhagen" in str(each.message) for each in caught)
    findings = [_compare_case(model, case, results, warned) for case, results in expected]
    same = [pair for pair, finding in zip(expected, findings, strict=True) if finding.outcome is Outcome.SAME]
    if same:
        case, results = same[0]
        with StandIn(broken=True).installed():
            if (effect := _difference(case.run(model), results)) < 5 * TOLERANCE:
                blind = Finding(Outcome.BLIND, case.name, f"a wrong mask gives {effect:.1e}")
                findings = [blind, *(each for each in findings if each.outcome is not Outcome.SAME)]
        findings += _in_bf16(model_class, config, case)
    return findings


def _compare_case(model: Any, case: Case, expected: list[Tensor], warned: bool) -> Finding:
    stand_in = StandIn()
    try:
        with stand_in.installed():
            difference = _difference(case.run(model), expected)
    except Exception as error:
        return _failure(case.name, error)
    if difference > TOLERANCE:
        return Finding(Outcome.WRONG, case.name, f"off by {difference:.1e}")
    if stand_in.calls:
        return Finding(Outcome.SAME, case.name, f"within {difference:.1e}")
    return Finding(Outcome.UNUSED, case.name, "with a warning" if warned else "with no warning")


def _in_bf16(model_class: Any, config: Any, case: Case) -> list[Finding]:
    """Whether a kernel would take these calls: their types, head dims and shapes."""
    for implementation in ("fmhagen", "eager"):
        try:
            with StandIn(checked=True).installed():
                case.run(models.build(model_class, config, implementation, torch.bfloat16), torch.bfloat16)
        except Exception as error:
            if implementation == "eager":
                break
            failure = _failure(f"{case.name}, bf16", error)
        else:
            return [] if implementation == "fmhagen" else [failure]
    return []


def _difference(results: list[Tensor], expected: list[Tensor]) -> float:
    if [each.shape for each in results] != [each.shape for each in expected]:
        return torch.inf
    errors = []
    for ours, theirs in zip(results, expected, strict=True):
        error = torch.where(ours == theirs, 0, ours - theirs).double().norm()
        size = torch.where(theirs.abs() < 1e30, theirs, 0).double().norm()  # models ban a token with a huge logit
        errors.append((error / size.clamp(min=1e-30)).nan_to_num(nan=torch.inf))
    return float(max(errors))


def _failure(case: str, error: Exception) -> Finding:
    """A KeyError's 'fmhagen' names no cause, and nor does a type's full name."""
    explained = isinstance(error, ValueError) and "fmhagen" in str(error).replace("'s", "").split()
    return Finding(Outcome.REFUSED if explained else Outcome.OBSCURE, case, _describe(error))


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]
