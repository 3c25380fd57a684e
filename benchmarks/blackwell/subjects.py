"""The specs that the report covers: the shipped ones for Blackwell, and the grid's as `attention` would derive them."""

from pathlib import Path

import yaml

from benchmarks.grid import HEAD_DIMS
from fmhagen.codegen.check import plan_document, values_of
from fmhagen.codegen.spec.settings import read_spec
from fmhagen.loading.sources import shipped_specs
from fmhagen.runtime.hardware import ARCHITECTURES

BLACKWELLS = tuple(name for name, each in ARCHITECTURES.items() if each.emulated_on)


def write_specs(arch: str, folder: Path) -> dict[str, Path]:
    grid = {
        f"d{head_dim}_{'full' if mask == 'none' else mask}": {
            "dtype": "bf16",
            "head_dim": head_dim,
            "mask": mask,
            "schedule": {"order": "dynamic"},
            "backward": True,
        }
        for head_dim in HEAD_DIMS
        for mask in ("none", "causal")
    }
    documents = {name: read_spec(path) for name, path in shipped_specs().items()}
    shipped = {
        name: values_of(each) for name, each in documents.items() if plan_document(each).attention.arch in BLACKWELLS
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = {}
    for name, values in (grid | shipped).items():
        paths[name] = folder / f"{name}.yaml"
        paths[name].write_text(yaml.safe_dump(values | {"arch": arch}, sort_keys=False))
    return paths
