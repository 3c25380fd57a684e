"""The legal plans of a spec. The list depends on the spec alone, so two machines make the same one."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fmhagen.codegen.check import Values, apply_fix, try_plan
from fmhagen.codegen.emit.header import module_name
from fmhagen.codegen.emit.render import render
from fmhagen.codegen.families import family_of
from fmhagen.codegen.model.attention import read_attention
from fmhagen.codegen.model.plan import Plan
from fmhagen.codegen.model.program import Direction, Program
from fmhagen.codegen.report.estimate import estimate
from fmhagen.codegen.spec.errors import Fix, Key
from fmhagen.codegen.spec.schema import Spec
from fmhagen.runtime.module import Module
from fmhagen.runtime.store.target import Target


@dataclass(frozen=True)
class Candidate:
    name: str  # of the spec
    settings: Mapping[Key, object]  # that it adds to the spec
    program: Program

    @property
    def plan(self) -> Plan:
        return self.program.main

    def __str__(self) -> str:
        return ", ".join(f"{'.'.join(key)} {value}" for key, value in self.settings.items()) or "the spec as it is"

    @functools.cached_property
    def target(self) -> Target:
        return Target(Module.parse(module_name(self.name, self.program.direction), render(self.program)))


def candidates(name: str, values: Values, direction: Direction = "forward") -> Iterator[Candidate]:
    """The spec as it is, then with one of its open keys set, then two, and so on. The estimate orders each group.

    The planner fits the other keys to those that are set, so the first few plans already differ widely.
    """
    spec = Spec.model_validate(values)
    family = family_of(read_attention(spec), direction)
    knobs = {key: options for key, options in family.knobs.items() if _given(spec, key) is None}
    seen: set[str] = set()
    for count in range(len(knobs) + 1):
        found = []
        for settings in _settings(knobs, count):
            if (program := try_plan(with_settings(values, settings), direction)) and repr(program) not in seen:
                seen.add(repr(program))
                found.append(Candidate(name, settings, program))
        yield from sorted(found, key=lambda candidate: _promise(candidate.plan))


def with_settings(values: Values, settings: Mapping[Key, object]) -> Values:
    """A `backward: true` becomes a section if one of its keys is set."""
    return functools.reduce(apply_fix, (Fix(key[:-1], {key[-1]: value}) for key, value in settings.items()), values)


def _promise(plan: Plan) -> tuple[float, ...]:
    """Lower is better. In decode the rows of a taller tile would only be empty."""
    step = estimate(plan)
    return (plan.tile_q, max(step.cycles.values()) / plan.tile_kv) if plan.attention.decode else (-step.share_of_peak,)


def _settings(knobs: Mapping[Key, tuple[object, ...]], count: int) -> Iterator[dict[Key, object]]:
    for keys in itertools.combinations(knobs, count):
        for chosen in itertools.product(*(knobs[key] for key in keys)):
            yield dict(zip(keys, chosen, strict=True))


def _given(section: Any, key: Key) -> object:
    for name in key:
        section = getattr(section, name, None)
    return section
