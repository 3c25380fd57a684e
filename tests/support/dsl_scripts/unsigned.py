"""Compiles a module as trace.py does, but fails where two Uint32 are compared as signed numbers.

The DSL does that when the right one is a tensor's extent.
"""

import runpy
import sys

from cutlass import Uint32

UNSIGNED_PREDICATES = range(6, 10)  # of arith.cmpi


def checked(compare):
    def compare_unsigned(left, right, **options):
        result = compare(left, right, **options)
        if isinstance(right, Uint32) and not isinstance(result.value, bool):
            assert int(result.value.owner.attributes["predicate"]) in UNSIGNED_PREDICATES, "compared as signed"
        return result

    return compare_unsigned


for name in ("__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Uint32, name, checked(getattr(Uint32, name)))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
