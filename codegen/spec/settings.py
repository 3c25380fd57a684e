"""Values that the command line sets over a spec's own, as `--set tiler.kv=64`."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .document import Document, parse_option, read_document
from .errors import Key
from .schema import spelt_out
from .wording import is_known

FLAG = "--set"


def read_spec(path: Path, settings: Sequence[str] = ()) -> Document:
    """Each setting is KEY=VALUE, with dots in KEY and YAML in VALUE. An empty VALUE removes the key."""
    return functools.reduce(_with_setting, settings, read_document(path))


def _with_setting(document: Document, setting: str) -> Document:
    name, _, _ = setting.partition("=")
    key = tuple(part.strip() for part in name.split("."))
    given = parse_option(document.path, f"{FLAG} {setting}", key, len(FLAG) + 1)
    if not isinstance(document.values, dict):
        return document  # it is refused as it is

    def kept(places: Any) -> Any:
        return {place: at for place, at in places.items() if place[: len(key)] != key}

    sections = {key[:depth]: given.positions[key] for depth in range(1, len(key))}
    return replace(
        document,
        values=_with_value(document.values, key, given.values),
        positions=sections | kept(document.positions) | dict(given.positions),
        scalars=kept(document.scalars) | given.scalars,
        aliased=document.aliased - {key[:1]},
        problems=(*document.problems, *given.problems),
    )


def _with_value(values: dict[str, Any], key: Key, value: object) -> dict[str, Any]:
    """An unknown key stays even with no value, so that a misspelt removal is refused."""
    removal = value is None and is_known(key)
    edited = section = copy.deepcopy(values)
    for depth, name in enumerate(key[:-1], 1):
        inner = section.get(name)
        if inner is not None and not isinstance(inner, dict):
            try:
                inner = spelt_out(key[:depth], inner)
            except ValueError:
                return values  # the spec's own value is wrong, and is reported
        if removal and inner is None:
            return values
        section[name] = section = inner or {}
    if value is None and (removal or key[-1] in section):
        section.pop(key[-1], None)
    else:
        section[key[-1]] = value
    return edited
