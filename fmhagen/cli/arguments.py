"""The arguments that several commands share."""

import argparse
import re
from pathlib import Path

from fmhagen.codegen.spec.errors import clipped
from fmhagen.codegen.spec.settings import FLAG


def add_specs(parser: argparse.ArgumentParser) -> None:
    description = "a spec, a folder of specs, the name of a shipped spec, or a generated module"
    parser.add_argument("specs", metavar="SPEC", nargs="+", help=description)
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    description = "use this value in place of the spec's, as in tiler.kv=64; may be repeated; KEY= removes the key"
    parser.add_argument(
        FLAG, dest="settings", metavar="KEY=VALUE", type=_setting, action="append", default=[], help=description
    )


def add_bundle(parser: argparse.ArgumentParser) -> None:
    description = "take the kernels from this folder and compile nothing (default: FMHAGEN_BUNDLE)"
    parser.add_argument("--bundle", type=Path, help=description)


def add_emulate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="emulate sm_100a kernels on a Hopper GPU")


def add_batch_and_heads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch", type=count, help="default: as many as make 32k tokens")
    parser.add_argument("--heads", type=_heads, metavar="Q[/KV]", help="default: 2048 / head_dim")


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _setting(text: str) -> str:
    name, equals, _ = text.partition("=")
    if not (equals and all(part.strip() for part in name.split("."))):
        raise argparse.ArgumentTypeError(f"{clipped(text)!r} is not KEY=VALUE, such as tiler.kv=64")
    return text


def _heads(text: str) -> tuple[int, int]:
    first, slash, second = text.partition("/")
    heads_q, heads_kv = count(first), count(second if slash else first)
    if heads_q % heads_kv:
        raise argparse.ArgumentTypeError(f"{heads_q} query heads are no multiple of {heads_kv} KV heads")
    return heads_q, heads_kv
