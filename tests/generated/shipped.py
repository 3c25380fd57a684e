"""The checked-in modules, forward and backward."""

import functools

from fmhagen.codegen.emit.build import programs_in
from fmhagen.codegen.emit.header import module_path
from fmhagen.loading.sources import shipped_specs
from tests.support.programs import GENERATED


@functools.cache
def shipped_programs():
    """By the name of each one's module."""
    specs = shipped_specs().values()
    return {module_path(spec, each.direction).stem: each for spec in specs for each in programs_in(spec)}


def path_of(name):
    return GENERATED / f"{name}.py"
