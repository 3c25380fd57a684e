"""The JSON Schema, and what is made from it. `pytest --update-goldens` rewrites specs/schema.json and docs/spec.md."""

import json
import re

import jsonschema
import pytest
import yaml
from pydantic import ValidationError

from fmhagen.cli import main
from fmhagen.codegen.spec.json_schema import json_schema, reference
from fmhagen.codegen.spec.schema import Spec
from fmhagen.loading.sources import shipped_specs
from tests.support import ROOT

LEAST = {"arch": "sm_90a", "dtype": "bf16", "head_dim": 64}


def test_the_shipped_schema_is_what_the_command_prints(golden, capsys):
    assert main(["schema"]) == 0
    text = capsys.readouterr().out
    jsonschema.Draft202012Validator.check_schema(json.loads(text))
    golden(ROOT / "specs" / "schema.json", text)


def test_the_reference_is_current(golden):
    page = ROOT / "docs" / "spec.md"
    text, found = re.subn(r"(?m)^\| Key \| Values .*(\n\|.*)*", lambda _: reference(), page.read_text())
    assert found == 1
    golden(page, text)


def test_every_key_has_hover_text():
    schema = json_schema()
    keys = [item for section in (schema, *schema["$defs"].values()) for item in section["properties"].items()]
    assert [name for name, key in keys if "description" not in key] == []


@pytest.mark.parametrize("name", shipped_specs())
def test_a_shipped_spec_points_to_the_schema_and_satisfies_it(name):
    text = shipped_specs()[name].read_text()
    assert text.startswith("# yaml-language-server: $schema=schema.json\n")
    jsonschema.validate(yaml.safe_load(text), json_schema())


@pytest.mark.parametrize(
    "change",
    [
        *({"maks": "causal"}, {"mask": "casual"}, {"mask": {"left": -1}}, {"dtype": "fp8"}, {"head_dim": 100}),
        *({"head_dim": {"qk": 64}}, {"tiler": {"kv": True}}, {"softmax": {"parameters": ["Slope"]}}),
    ],
    ids=str,
)
def test_an_editor_underlines_what_the_models_refuse(change):
    with pytest.raises(ValidationError):
        Spec.model_validate(LEAST | change)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(LEAST | change, json_schema())
