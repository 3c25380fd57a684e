"""From a document to its program, or to an error that says where, why and what would work."""

import copy
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import ValidationError

from .families import make_programs
from .model.program import Direction, Program
from .spec.document import Document
from .spec.errors import Fix, Key, Problem, Refusal, report
from .spec.schema import Spec
from .spec.wording import close_key, problems_of

Values = dict[str, Any]

# Keys that mean something only together.
_FORMULA_KEYS = {"softmax": ("score", "parameters"), "mask": ("where", "labels")}
_ABSENT = object()
# The choices that decide a kernel's speed, and the fields of a plan that hold them.
_CHOICES = {("tiler", "q"): "tile_q", ("tiler", "kv"): "tile_kv"}


def plan_document(document: Document, direction: Direction = "forward") -> Program:
    for program in programs_of(document):
        if program.direction == direction:
            return program
    problem = Problem(document.position(("backward",)), "this spec has no backward", "add `backward: true`")
    raise report(document.path, document.text, [problem])


def programs_of(document: Document) -> tuple[Program, ...]:
    """The planner speaks only once the spelling is right: what it would say before might follow from a typo."""
    values, problems = values_of(document), list(document.problems)
    try:
        spec = Spec.model_validate(values)
        if not problems:
            return make_programs(spec)
    except ValidationError as error:
        problems += problems_of(document, error.errors())
    except Refusal as refusal:
        problems += _refusal_problems(document, values, refusal)
    raise report(document.path, document.text, problems)


def values_of(document: Document) -> Any:
    """The document's values, less any top-level key that is there only to hold an anchor for the others."""
    if not isinstance(document.values, dict):
        return document.values
    holders = {key[0] for key in document.aliased if len(key) == 1 and not close_key(key)}
    return {name: value for name, value in document.values.items() if name not in holders}


def try_plan(values: Values, direction: Direction = "forward") -> Program | None:
    try:
        return next((each for each in make_programs(Spec.model_validate(values)) if each.direction == direction), None)
    except (Refusal, ValidationError):
        return None


def apply_fix(values: Values, fix: Fix) -> Values:
    edited = section = copy.deepcopy(values)
    for name in fix.key:
        section[name] = dict(section[name]) if isinstance(section.get(name), dict) else {}
        section = section[name]
    for name, value in fix.changes.items():
        section[name] = value
        if value is None:
            del section[name]
    return edited


def _refusal_problems(document: Document, values: Values, first: Refusal) -> Iterator[Problem]:
    refusals = _independent_refusals(document, values, first)
    for refusal in refusals:
        rest = values
        for other in refusals:
            rest = rest if other is refusal else _set_aside(rest, other)
        notes = (*refusal.notes, *_offer(rest, refusal, alone=len(refusals) == 1))
        yield Problem(document.position(refusal.key, refusal.offset), refusal.message, refusal.label, notes)


def _independent_refusals(document: Document, values: Values, first: Refusal) -> list[Refusal]:
    """The planner stops at one refusal. With that key left for it to choose, it may find fault with another.

    Whether a memory overflows depends on every key, so that is said only of a spec with nothing else wrong.
    """
    refusals = [first]
    while not refusals[-1].memory and (rest := _set_aside(values, refusals[-1])) != values:
        values = rest
        try:
            make_programs(Spec.model_validate(values))
        except Refusal as refusal:
            places = [document.position(earlier.key) for earlier in refusals]
            if refusal.memory or refusal.key not in document.positions or document.position(refusal.key) in places:
                break
            refusals.append(refusal)
    return refusals


def _set_aside(values: Values, refusal: Refusal) -> Values:
    """`values` without the key refused. A required key stays."""
    key = refusal.key
    if Spec.model_fields[key[0]].is_required():
        return values
    if key[1:] and key[1] in (together := _FORMULA_KEYS.get(key[0], ())):
        return apply_fix(values, Fix(key[:1], dict.fromkeys(together)))
    return apply_fix(values, Fix(key[:-1], {key[-1]: None})) if _lookup(values, key) is not _ABSENT else values


def _lookup(values: Any, key: Key) -> Any:
    for name in key:
        values = values.get(name, _ABSENT) if isinstance(values, dict) else _ABSENT
    return values


def _offer(values: Values, refusal: Refusal, alone: bool) -> list[str]:
    """The lines that list the refusal's fixes: those that work, one for each setting."""
    offers: dict[object, tuple[str, str]] = {}
    unasked = try_plan(_set_aside(values, refusal))
    for guess in refusal.fixes:
        fix = _less_needless_removals(guess, values)
        setting = (fix.key, *fix.changes)
        if fix.changes and setting not in offers and (program := try_plan(edited := apply_fix(values, fix))):
            use = [_use_of(program, refusal.memory)] if refusal.memory else []
            offers[setting] = _as_typed(fix, edited), "; ".join([*use, *_side_effects(unasked, program, edited, fix)])
    if not offers:
        return []
    width = max(len(edit) for edit, _ in offers.values())
    heading = "any one of these fits:" if len(offers) > 1 else "this fits:"
    lines = [f"  {edit:<{width}}    {measure}".rstrip() for edit, measure in offers.values()]
    return [heading if alone else f"with the other errors mended, {heading}", *lines]


def _side_effects(unasked: Program | None, fixed: Program, values: Values, fix: Fix) -> Iterator[str]:
    """What the planner chooses otherwise with the fix than it does without the key that was refused."""
    edited = {(*fix.key, name) for name in fix.changes}
    if not unasked or ("arch",) in edited:
        return
    pairing = "cluster" if unasked.main.cta_group == fixed.main.cta_group else "cta_group"  # a pair is also a cluster
    for key, field in (_CHOICES | {("schedule", pairing): pairing}).items():
        before, after = getattr(unasked.main, field), getattr(fixed.main, field)
        if before != after and key not in edited and _lookup(values, key) is _ABSENT:
            yield f"makes {'.'.join(key)} {after}, not {before}"


def _use_of(program: Program, memory: str) -> str:
    layout = program.main.memories[memory]
    return f"{layout.used} {layout.memory.unit}"


def _less_needless_removals(fix: Fix, values: Values) -> Fix:
    present = {name for name in fix.changes if _lookup(values, (*fix.key, name)) is not _ABSENT}
    return Fix(fix.key, {name: value for name, value in fix.changes.items() if value is not None or name in present})


def _as_typed(fix: Fix, edited: Values) -> str:
    """The section as it is to read, or the keys to delete."""
    if all(value is None for value in fix.changes.values()):
        return "remove " + " and ".join(".".join((*fix.key, name)) for name in fix.changes)
    shown = {".".join(fix.key): _lookup(edited, fix.key)} if fix.key else dict(fix.changes)
    return yaml.safe_dump(shown, default_flow_style=True, sort_keys=False, width=1000).strip()[1:-1]
