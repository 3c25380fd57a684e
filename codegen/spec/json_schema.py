"""The spec's models as a JSON Schema for editors, and that schema as the table in docs/spec.md."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, NoDefault

from .schema import Spec

Schema = dict[str, Any]


class _ForEditors(GenerateJsonSchema):
    """Keys stay in the models' order and get no titles, which a hover would only repeat."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def get_default_value(self, schema: Any) -> Any:
        """Editors paste a default as they complete its key, and an empty section is no help there."""
        default = super().get_default_value(schema)
        return default if isinstance(default, bool | str) else NoDefault


def json_schema() -> Schema:
    schema = Spec.model_json_schema(schema_generator=_ForEditors)
    return {"$schema": _ForEditors.schema_dialect, **schema, "title": "fmhagen spec"}


def reference() -> str:
    """A Markdown table with a row for each key."""
    schema = json_schema()
    rows = [f"| {' | '.join(row)} |" for row in _rows(schema, schema["$defs"], "")]
    return "\n".join(["| Key | Values | Default | Meaning |", "|---|---|---|---|", *rows])


def _rows(section: Schema, definitions: Schema, prefix: str) -> Iterator[tuple[str, ...]]:
    """Keys that hold the same kind of section, as those of `tmem` do, share its rows."""
    holders: dict[str, list[str]] = {}
    for name, key in section["properties"].items():
        holders.setdefault(_section_name(key), []).append(name)
    for name, key in section["properties"].items():
        if "description" not in key:
            continue
        default = f"`{json.dumps(key['default']).strip(chr(34))}`" if "default" in key else ""
        values = ", ".join(filter(None, map(_values, key.get("anyOf", [key]))))
        yield (
            f"`{prefix}{name}`",
            values,
            "required" if name in section.get("required", ()) else default,
            key["description"],
        )
        if (inner := _section_name(key)) and name == holders[inner][-1]:
            yield from _rows(definitions[inner], definitions, f"{prefix}{name if len(holders[inner]) == 1 else '*'}.")


def _section_name(key: Schema) -> str:
    return "".join(option.get("$ref", "").rpartition("/")[2] for option in key.get("anyOf", [key]))


def _values(option: Schema) -> str:
    if "enum" in option or "const" in option:
        return ", ".join(f"`{word}`" for word in option.get("enum") or [option["const"]])
    if "minimum" in option:
        return f"{option['minimum']:.10g} to {option['maximum']:.10g}"
    kinds = {"boolean": "`true`, `false`", "string": "text", "array": f"up to {option.get('maxItems')} names"}
    return "a section" if "$ref" in option else kinds.get(option["type"], "")
