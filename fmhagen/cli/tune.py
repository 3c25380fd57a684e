"""Find a spec's fastest plan for one shape, and write it as a spec.

Keys that the spec sets stay as they are. A spec with `backward` has its forward and its backward tuned in turn.
To compile on one machine and time on another, run this with `--compile-only --bundle B` on the first, copy B, and run
it with `--bundle B` and the shape on the second.
"""

import argparse
import contextlib
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml

from fmhagen.cli import arguments
from fmhagen.codegen.check import Values, programs_of, values_of
from fmhagen.codegen.emit.build import write
from fmhagen.codegen.model.program import Direction
from fmhagen.codegen.report.estimate import estimate
from fmhagen.codegen.spec.document import Document
from fmhagen.codegen.spec.errors import printable, refuse_file
from fmhagen.codegen.spec.settings import read_spec
from fmhagen.loading.sources import path_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.scratch import scratch
from fmhagen.tune import race
from fmhagen.tune.candidates import Candidate, candidates, with_settings
from fmhagen.tune.worker import Worker

MARK = "# Tuned by fmhagen for "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a spec, or the name of a shipped spec")
    arguments.add_settings(parser)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--seq", type=arguments.count, help="the length to tune for; for decode, that of the cache")
    action.add_argument("--list", action="store_true", help="only list the plans")
    action.add_argument("--compile-only", action="store_true", help="only compile the plans, into --bundle")
    arguments.add_batch_and_heads(parser)
    parser.add_argument("--limit", type=arguments.count, default=24, help="plans for each direction (default: 24)")
    parser.add_argument(
        "--direction", choices=get_args(Direction), help="tune only this (default: all that the spec has)"
    )
    parser.add_argument("--bundle", type=Path, help="take the plans from this folder and compile nothing")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="default: STEM_tuned.yaml beside the spec")


def run(args: argparse.Namespace) -> int:
    if args.compile_only and not args.bundle:
        print("fmhagen tune: error: --compile-only needs --bundle", file=sys.stderr)
        return 2
    spec = path_of(args.spec)
    directions = _directions(document := read_spec(spec, args.settings), args.direction)
    values = values_of(document)
    legal = {direction: candidates(spec.stem, values, direction) for direction in directions}
    fields = {direction: list(itertools.islice(plans, args.limit)) for direction, plans in legal.items()}
    if args.list:
        for direction, field in fields.items():
            _list(field, more=sum(1 for _ in legal[direction]))
        return 0
    if args.compile_only:
        compiled = [_compile(field, Bundle(args.bundle)) for field in fields.values()]
        return 0 if all(compiled) else 1
    # A shipped spec's folder is not the user's to write in.
    output = args.output or Path(args.spec).with_name(f"{spec.stem}_tuned.yaml")
    if output.exists() and not output.read_bytes().startswith(MARK.encode()):
        raise refuse_file(output, "it exists and was not written by `fmhagen tune`; name another file with -o")
    winners = {}
    for direction, field in fields.items():
        shape, winner = _tune(field, args)
        gain = f", {winner.speedup:.3f} times as fast as the spec as it is" if winner.speedup else ""
        chosen = f"{winner.candidate}{gain if winner.candidate.settings else ''}"
        print(f"{_kind(field)}winner, which passed verify: {chosen}")
        winners[direction] = winner
    write({output: _tuned(values, shape, winners)})
    print(f"wrote {output}")
    return 0


def _directions(document: Document, only: Direction | None) -> list[Direction]:
    directions = [program.direction for program in programs_of(document) if only in (None, program.direction)]
    if not directions:
        raise refuse_file(document.path, "it has no backward to tune; add `backward: true`")
    return directions


def _kind(field: Sequence[Candidate]) -> str:
    """The word before "plans" or "winner". The forward's need none."""
    return "backward " * any(candidate.program.direction == "backward" for candidate in field)


def _tuned(values: Values, shape: str, winners: Mapping[Direction, race.Result]) -> str:
    """The text of the spec with the winners' keys. Those of one direction never change the other's module."""
    times = [f"{_kind([each.candidate])}{race.duration(each.seconds)}" for each in winners.values()]
    settings = {key: value for each in winners.values() for key, value in each.candidate.settings.items()}
    body = yaml.safe_dump(with_settings(values, settings), sort_keys=False, default_flow_style=False, width=120)
    return f"{MARK}{printable(shape)}: {', '.join(times)}.\n{body}"


def _list(field: Sequence[Candidate], more: int) -> None:
    width = max(len(str(candidate)) for candidate in field)
    for candidate in field:
        plan, bound = candidate.plan, estimate(candidate.plan)
        sizes = f"{plan.tile_q:3} x {plan.tile_kv:<3}  {plan.smem.used:6} bytes of SMEM"
        print(f"{candidate!s:{width}}  {sizes}  estimated {bound.share_of_peak:4.0%} of peak")
    print(f"{len(field)} of {len(field) + more} legal {_kind(field)}plans{'; --limit takes more' if more else ''}")


def _compile(field: Sequence[Candidate], bundle: Bundle) -> list[Candidate]:
    print(f"compiling {len(field)} {_kind(field)}plans", flush=True)
    return race.compile_all(field, bundle)


def _tune(field: Sequence[Candidate], args: argparse.Namespace) -> tuple[str, race.Result]:
    with scratch() as folder:
        bundle = Bundle(args.bundle or folder)
        if args.bundle and not bundle.entries():
            raise KernelError(f"{args.bundle} holds no kernels: run `fmhagen tune` with --compile-only first")
        make = functools.partial(_track, field[0].target, bundle.folder, args.seq, args.batch, args.heads)
        with contextlib.closing(Worker(make)) as track:
            shape = track.call("describe")  # with no suitable GPU, this fails before minutes of compiling
            field = field if args.bundle else _compile(field, bundle)
            print(f"checking and timing {len(field)} {_kind(field)}plans at {shape}", flush=True)
            results = race.heats(field, bundle, track)
            print("timing the best in turn", flush=True)
            return shape, race.final(results, track)


def _track(*settings: Any) -> object:
    """Only the worker imports torch."""
    from fmhagen.tune.track import Track

    return Track(*settings)
