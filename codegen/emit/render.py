"""Writes a program down as the text of a module."""

import functools
import json
import re
from pathlib import Path

import jinja2
from jinja2.ext import Extension

from ..families.dealing import job_words
from ..families.family import SPLIT_QUERIES
from ..model.program import Program
from ..report.explain import describe
from ..spec import expressions
from . import conditions, words
from .layout import lay_out
from .link import link

_HERE = Path(__file__).parent


def render(program: Program) -> str:
    """The module for `program`, less the header that names its spec.

    A user's text never reaches its code: formulas are printed from their trees, and names are plain identifiers.
    """
    a, plan = program.attention, program.main
    context = {
        "program": program,
        "plan": plan,
        "a": a,
        "tensors": functools.partial(words.tensors, program.arguments),
        "q_loader": functools.partial(words.q_loader, plan),
        "kv_loader": functools.partial(words.kv_loader, plan),
        "division": words.division(plan),
        "tile_fields": words.tile_fields(plan),
        "tile_rows": "CLUSTER * TILE_Q" if plan.cluster > 1 else "TILE_Q",
        "thread_keys": "TILE_KV" if plan.thread_keys == plan.tile_kv else "THREAD_KEYS",
        "own_keys": " + row_half() * THREAD_KEYS" * (plan.thread_keys < plan.tile_kv),
        "mask": words.mask(a),
        "among_seen": f".among(*self.{words.seen_keys(a)})" if a.has_unseen_keys else "",
        "first_key": functools.partial(words.first_key, a),
        "where_fields": functools.partial(conditions.fields, a),
        "job_words": job_words(a),
        "pattern": words.pattern(a, program.arguments),
        "scaling": words.scaling(a, program.arguments),
        "tile_scaling": words.tile_scaling(a),
        "row_scale": words.row_scale(a),
        "operand_type": "OPERAND_DTYPE" if plan.in_fp16 else "DTYPE",
        "late_scale": words.late_scale(a),
        "inverse_late": words.inverse_late(a),
    }
    return link(lay_out(_environment().get_template(f"{program.family}/module.py.j2").render(context)))


class _KeepIndent(Extension):
    """Where `{{ ... }}` stands alone on a line, every line of its value gets that line's indent."""

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        alone = r"(?m)^( +)\{\{ ([^{}\n]*) \}\}$"
        return re.sub(alone, lambda m: f"{m[1]}{{{{ ({m[2]}) | string | trim | indent({len(m[1])}) }}}}", source)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_HERE / "templates", _HERE.parent / "families"]),
        extensions=[_KeepIndent],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        optimized=False,  # folding constants takes longer than it saves
    )
    environment.globals.update(Variable=words.Variable, Variables=words.Variables)
    environment.globals.update(SPLIT_QUERIES=SPLIT_QUERIES)
    environment.filters.update(describe=describe, cute_name=words.cute_name, declaration=words.declaration)
    environment.filters.update(score_text=expressions.source, score_code=words.score_code, quoted=json.dumps)
    environment.filters.update(slope_code=words.slope_code, with_maps=words.with_maps)
    environment.filters.update(pair_code=conditions.pair_code, bounds_code=conditions.bounds_code)
    environment.filters.update(wrapped_text=conditions.wrapped_text)
    return environment
