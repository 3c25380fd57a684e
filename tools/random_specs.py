"""Write seeded random specs that the planner accepts, to compile and verify like any others.

python -m tools.random_specs FOLDER
fmhagen compile FOLDER --emulate -o BUNDLE
fmhagen verify FOLDER --emulate --bundle BUNDLE
"""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from fmhagen.codegen.families import make_program
from fmhagen.codegen.families.sm100.planner import Sm100Plan
from fmhagen.codegen.model.attention import THIN_ROWS
from fmhagen.codegen.model.hardware import ARCHITECTURES
from fmhagen.codegen.spec.errors import Refusal
from fmhagen.codegen.spec.schema import Spec
from fmhagen.runtime.interface import Direction

Values = dict[str, Any]

Kind = Callable[[Sm100Plan], bool]


def _laid_out(teams: int, s_stages: int, p: str) -> Kind:
    return lambda plan: _layout_of(plan) == (teams, s_stages, p) and plan.shape.rows == 128


def _shaped(ctas: int, tile_q: int) -> Kind:
    return lambda plan: (plan.cta_group, plan.tile_q) == (ctas, tile_q)


KINDS: list[Kind] = [
    *(_laid_out(*shape, p) for shape in [(2, 2), (1, 2), (1, 1)] for p in ("inside s", "tmem", "smem")),
    *(_shaped(*shape) for shape in [(2, 256), (2, 128), (2, 64), (1, 64)]),
    lambda plan: plan.lead > 1,
    lambda plan: plan.q_source == "tmem",
]
BACKWARD_LAYOUTS: list[Values | None] = [
    None,
    {"p": {"reuses": "s"}},
    {"dv": {"at": 0}, "dq": {"reuses": "dp"}},
    {"dp": {"at": 384}, "s": {"at": 32}, "p": {"reuses": "s", "at": 64}, "dq": {"reuses": "dp"}},
    {"sums": {"stages": 1}},
    {"dp": {"reuses": "sums"}, "s": {"reuses": "sums"}},
    {"s": {"at": 0}, "dp": {"at": 384}},
]
CONDITIONS: list[Values] = [
    {"where": "doc[q_pos] == doc[k_pos]", "labels": ["doc"]},
    {"where": "k_pos <= q_pos or k_pos < prefix[q_pos]", "labels": ["prefix"]},
    {"where": "q_pos // 200 == k_pos // 200"},
    {"where": "k_pos < 4 or abs(q_pos - k_pos) < 100 * (1 + head % 3)"},
    {"where": "kept[k_pos] and (k_pos - q_pos) % 500 < 400", "labels": ["kept"]},
]
FP8_KINDS: list[Values] = [{"kv_dtype": "e4m3"}, {"kv_dtype": "e4m3", "q_dtype": "e4m3"}, {"kv_dtype": "e5m2"}]


def random_specs(arch: str, seed: int = 0) -> Iterator[Values]:
    """Well-formed specs without end. Many break a rule of the planner."""
    rng = random.Random(f"{arch} {seed}")
    while True:
        yield _without_gaps(_spec(rng, arch))


def accepted_specs(arch: str, seed: int = 0) -> Iterator[Values]:
    """On Blackwell they take the kinds of kernel in turn, so that a short list misses none."""
    return _of_each_kind(random_specs(arch, seed))


def _of_each_kind(specs: Iterator[Values]) -> Iterator[Values]:
    wanted = itertools.cycle(KINDS)
    is_wanted = next(wanted)
    for values in specs:
        try:
            plan = make_program(Spec.model_validate(values)).main
        except Refusal:
            continue
        if not isinstance(plan, Sm100Plan) or is_wanted(plan):
            yield values
            is_wanted = next(wanted)


def masked_specs(arch: str, seed: int = 0) -> Iterator[Values]:
    """Those that are also accepted with a condition, an attn_mask, both, or indices."""
    rng = random.Random(f"masks {arch} {seed}")
    for values in accepted_specs(arch, seed):
        where, tensor = rng.choice(CONDITIONS), {"tensor": rng.choice(["bool", "bool", "fp32", values["dtype"]])}
        band = {"right": 0} if values.get("mask") == "causal" else values.get("mask", {})
        values = values | {"mask": band | rng.choice([where, where, tensor, tensor, where | tensor, {"indices": True}])}
        if _plans(values, "forward"):
            yield values


def fp8_specs(arch: str, seed: int = 0, masks: bool = False) -> Iterator[Values]:
    """Those that are also accepted with FP8. They take its three kinds in turn."""
    rng, kinds = random.Random(f"fp8 {arch} {seed}"), itertools.cycle(FP8_KINDS)
    kind = next(kinds)
    for values in (masked_specs if masks else accepted_specs)(arch, seed):
        order = rng.choice([None, None, "dynamic", "planned"]) if arch == "sm_90a" else None
        values = _without_gaps(values | kind | {"schedule": {"order": order} | values.get("schedule", {})})
        thin = values | {"tiler": {"q": THIN_ROWS}, "operands": {"v": values.get("operands", {}).get("v")}}
        if arch == "sm_90a" and rng.random() < 0.5 and _plans(thin := _without_gaps(thin), "forward"):
            values = thin
        if _plans(values, "forward"):
            yield values
            kind = next(kinds)


def backward_specs(arch: str, seed: int = 0, masks: bool = False) -> Iterator[Values]:
    """Those that are also accepted with a backward module."""
    rng = random.Random(f"backward {seed}")
    for values in (masked_specs if masks else accepted_specs)(arch, seed):
        for _ in range(1 if arch == "sm_90a" else 4):  # on Blackwell, many a guess at its TMEM is refused
            asked = {} if masks and "indices" in values["mask"] else _backward(rng, arch)  # that has few keys to set
            if masks and values["mask"].get("tensor", "bool") != "bool":
                asked["bias"] = rng.choice([None, True])
            if _plans(both := values | {"backward": _without_gaps(asked) or True}, "backward"):
                yield both
                break


def _backward(rng: random.Random, arch: str) -> Values:
    tiler = {"q": rng.choice([None, None, 64, 128]), "kv": rng.choice([None, None, 128, 256])}
    asked = {"deterministic": rng.choice([None, None, True]), "tiler": tiler, "stages": rng.choice([None, 2, 3])}
    return asked if arch == "sm_90a" else asked | {"tiler": None, "tmem": rng.choice(BACKWARD_LAYOUTS)}


def _plans(values: Values, direction: Direction) -> bool:
    try:
        make_program(Spec.model_validate(values), direction)
    except Refusal:
        return False
    return True


def _layout_of(plan: Sm100Plan) -> tuple[int, int, str]:
    return plan.teams, plan.channel("s").stages, "inside s" if plan.p_in_s else plan.p_source


def _spec(rng: random.Random, arch: str) -> Values:
    def maybe(chance: float, *options: object) -> object:
        return rng.choice(options) if rng.random() < chance else None

    def on_blackwell(chance: float, *options: object) -> object:
        return maybe(chance, *options) if blackwell else None

    blackwell = arch != "sm_90a"
    qk, v = _head_dims(rng)
    window = {"left": maybe(0.7, 0, 1, 100, 300), "right": maybe(0.7, 0, 0, 70), "align": maybe(0.4, "top_left")}
    return {
        "arch": arch,
        "dtype": rng.choice(["bf16", "fp16"]),
        "head_dim": qk if qk == v else {"qk": qk, "v": v},
        "mask": maybe(0.7, "causal", window),
        "batch": maybe(0.2, "varlen"),
        "cache": maybe(0.3, "padded", "paged"),
        "decode": maybe(0.2, True),
        "tiler": {
            "q": maybe(0.5, 64, 128, 256) if blackwell else maybe(0.3, 64, 128, 192),
            "kv": maybe(0.5, 16, 48, 64, 64, 96, 128, 128, 176, 256) if blackwell else maybe(0.3, 32, 64, 80, 128, 176),
            "v": maybe(0.15 if blackwell else 0.02, 64, 128, 256),
        },
        "operands": {
            "q": maybe(0.2, "tmem", "tmem", "smem", "rmem") if blackwell else maybe(0.3, "smem", "rmem"),
            "p": maybe(0.4, "smem", "smem", "tmem" if blackwell else "rmem"),
            "v": maybe(0.15, "k"),
        },
        "tmem": _tmem(rng) if rng.random() < (0.6 if blackwell else 0.02) else None,
        "smem": {"kv": {"stages": maybe(0.4, 1, 2, 3, 4, 5, 7)}},
        "softmax": {
            "normalize": maybe(0.2, False),
            "lse": maybe(0.15, False),
            "rescale_threshold": maybe(0.3, 0, 2.5, 8),
            "polynomial_exp2": maybe(0.3 if blackwell else 0.05, 0, 0.25, 0.5, 1),
            "sink": maybe(0.2, True),
            "softcap": maybe(0.2, 5, 30),
            "score": maybe(0.15, "score - abs(q_pos - k_pos) / 64", "score * (1 + head / 8)"),
        },
        "schedule": {
            "cluster": maybe(0.02 if blackwell else 0.3, 1, 2),
            "cta_group": on_blackwell(0.4, 1, 2, 2),
            "order": on_blackwell(0.4, "dynamic", "planned"),
        },
    }


def _head_dims(rng: random.Random) -> tuple[int, int]:
    usual, any_size = rng.choice([64, 64, 128, 128, 256, 512]), 8 * rng.randint(1, 32)
    pair = rng.choice([(192, 128), (576, 512), (any_size, usual), (usual, any_size)])
    return rng.choice([(usual, usual), (any_size, any_size), pair])


def _tmem(rng: random.Random) -> Values:
    """Regions in any order, packed or pinned. Pins are guesses, so many of them collide."""
    pinned = rng.random() < 0.6
    regions: Values = {
        name: {"at": 32 * rng.randrange(13) if pinned and rng.random() < 0.8 else None} for name in rng.sample("spo", 3)
    }
    regions["s"]["stages"] = rng.choice([1, 2, 3, 4, None])
    if rng.random() < 0.4:
        start = regions["s"]["at"]
        regions["p"] = {"reuses": "s", "at": None if start is None else start + 32 * rng.randrange(3)}
    else:
        regions["p"] = rng.choice([None, regions["p"] | {"stages": 1}, regions["p"] | {"stages": 2}])
    return regions


def _without_gaps(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    inner = {key: _without_gaps(value) for key, value in values.items()}
    return {key: value for key, value in inner.items() if value is not None and value != {}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arch", choices=list(ARCHITECTURES), default="sm_100a")
    kind = parser.add_mutually_exclusive_group()
    for flag, listing, about in [("--backward", backward_specs, "a backward module"), ("--fp8", fp8_specs, "FP8")]:
        kind.add_argument(flag, action="store_const", dest="listing", const=listing, help=f"each with {about}")
    parser.add_argument("--masks", action="store_true", help="each with a condition, an attn_mask or indices")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    forward = (masked_specs if arguments.masks else accepted_specs)(arguments.arch, arguments.seed)
    specs = arguments.listing(arguments.arch, arguments.seed, arguments.masks) if arguments.listing else forward
    for number, spec in enumerate(itertools.islice(specs, arguments.count)):
        (arguments.folder / f"random_{number:02}.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
