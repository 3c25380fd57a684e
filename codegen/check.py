"""From a document to its plan, or to an error that says where, why and what would work."""

import copy
import difflib
from collections.abc import Iterator
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from .document import Document
from .errors import Fix, Key, Refusal, SpecError
from .plan import make_plan
from .plan.model import Plan
from .spec import Spec


def plan_document(document: Document) -> Plan:
    try:
        return make_plan(Spec.model_validate(document.values))
    except ValidationError as error:
        messages = dict.fromkeys(_describe(document, details) for details in error.errors())
        raise SpecError("\n".join(messages)) from None
    except Refusal as refusal:
        notes = [*refusal.notes, *_offer(document, refusal)]
        message = document.diagnostic(refusal.key, refusal.message, refusal.label, notes, refusal.offset)
        raise SpecError(message) from None


def _describe(document: Document, details: ErrorDetails) -> str:
    key = tuple(map(str, details["loc"]))
    if details["type"] == "missing":
        return document.diagnostic(key, f"`{'.'.join(key)}` is required")
    if details["type"] == "extra_forbidden":
        known = _keys_beside(key)
        close = difflib.get_close_matches(key[-1], known, n=1)
        label = f"did you mean `{close[0]}`?" if close else f"the keys here are {', '.join(known)}"
        return document.diagnostic(key, f"unknown key `{'.'.join(key)}`", label)
    if key and key not in document.positions:  # a shorthand, such as one head_dim for both
        key = key[:-1]
    wanted = "should be a mapping of keys to values" if details["type"] == "model_type" else details["msg"]
    subject = f"`{'.'.join(key)}`" if key else "a spec"
    return document.diagnostic(key, f"{subject} {wanted.removeprefix('Input ').removeprefix('Value error, ')}")


def _keys_beside(key: Key) -> list[str]:
    section: type[BaseModel] = Spec
    for name in key[:-1]:
        annotation: Any = section.model_fields[name].annotation
        section = (get_args(annotation) or [annotation])[0]
    return list(section.model_fields)


def _offer(document: Document, refusal: Refusal) -> list[str]:
    """The lines that list the refusal's fixes: those that work, one for each setting."""
    offers = list(_working_fixes(document, refusal))
    if not offers:
        return []
    width = max(len(edit) for edit, _ in offers)
    heading = "any one of these fits:" if len(offers) > 1 else "this fits:"
    return [heading, *(f"  {edit:<{width}}    {measure}".rstrip() for edit, measure in offers)]


def _working_fixes(document: Document, refusal: Refusal) -> Iterator[tuple[str, str]]:
    offered = set()
    for fix in refusal.fixes:
        setting = (fix.key, *fix.changes)
        if setting in offered:
            continue
        values, edit = apply_fix(document.values, fix)
        try:
            plan = make_plan(Spec.model_validate(values))
        except (Refusal, ValidationError):
            continue
        offered.add(setting)
        yield edit, refusal.measure(plan) if refusal.measure else ""


def apply_fix(values: object, fix: Fix) -> tuple[object, str]:
    """The edited values, and the edit as the user would type it."""
    edited: Any = copy.deepcopy(values)
    section = edited
    for name in fix.key:
        section[name] = dict(section[name]) if isinstance(section.get(name), dict) else {}
        section = section[name]
    for name, value in fix.changes.items():
        section[name] = value
        if value is None:
            del section[name]
    shown = {".".join(fix.key): section} if fix.key else dict(fix.changes)
    return edited, yaml.safe_dump(shown, default_flow_style=True, sort_keys=False, width=1000).strip()[1:-1]
