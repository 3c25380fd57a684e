"""Makes a rendered module self-contained: copies in the `device/` helpers that it reaches, and writes its imports."""

import re
import sys
from collections import defaultdict

from .library import Import, library, uses

IMPORTS_MARK = "# <imports>\n"
HELPERS_HEADING = "# Helpers, copied from fmhagen's codegen/device/.\n"


def link(body: str) -> str:
    """`body` with its imports in place of `IMPORTS_MARK` and its helpers at the end.

    A method is reached if any code that is reached names an attribute so. One may reach more, so this goes round.
    """
    own, helpers = uses(body), library().helpers
    names, attributes = set(own.names), set(own.attributes)
    texts: list[str] = []
    while texts != (texts := [helper.text(attributes) for name, helper in helpers.items() if name in names]):
        for used in map(uses, texts):
            names |= used.names - own.defined
            attributes |= used.attributes
    imports = _import_block([source for name, source in library().imports.items() if name in names])
    copied = re.sub(r"^([A-Z_0-9]+ = .*\n)\n\n(?=[A-Z_0-9]+ = )", r"\1", "\n\n".join(texts), flags=re.MULTILINE)
    return "\n\n".join([body.replace(IMPORTS_MARK, imports), HELPERS_HEADING, copied])


def _import_block(imports: list[Import]) -> str:
    """In isort's order. Annotations are left unevaluated because they name helpers that come later."""
    standard = [source for source in imports if source.module.partition(".")[0] in sys.stdlib_module_names]
    others = [source for source in imports if source not in standard]
    sections = ["from __future__ import annotations\n", _import_lines(standard), _import_lines(others)]
    return "\n".join(filter(None, sections))


def _import_lines(imports: list[Import]) -> str:
    whole, members = [], defaultdict(list)
    for source in sorted(imports):
        renamed = f" as {source.alias}" if source.alias else ""
        if source.member:
            members[source.module].append(source.member + renamed)
        else:
            whole.append(f"import {source.module}{renamed}\n")
    return "".join([*whole, *(f"from {module} import {', '.join(names)}\n" for module, names in members.items())])
