"""Seeded specs in which every value of each feature meets every value of every other, on both architectures.
Each architecture's come a second time, in the dynamic and planned orders.

`python -m tests.support.sweep FOLDER` writes them, to compile and verify like any others. With `--backward` it writes
the sweep of specs that have a backward module, on Hopper. With `--masks` it writes those with a
condition, an attn_mask or indices, with `--weights` those with a sigmoid, a ReLU or a fixed maximum, with
`--calls` those with dropout, constants, a pooled cache or appended keys, and with `--fp8` those in FP8.
"""

import argparse
import functools
import itertools
import random
from pathlib import Path

import yaml

from fmhagen.codegen.check import try_plan
from tools.random_specs import FP8_KINDS

ARCHS = ("sm_90a", "sm_100a")
FEATURES = {
    "head_dim": (64, 128, 256, 512),
    "mask": ("none", "causal", "window", "band"),
    "dtype": ("bf16", "fp16"),
    "sink": (False, True),
    "softcap": (False, True),
    "score": (False, True),
    "batch": ("dense", "varlen"),
    "cache": ("dense", "padded", "paged"),
    "decode": (False, True),
    "result": ("lse", "no lse", "partial"),
    "v_is_k": (False, True),
}
BACKWARD_FEATURES = {
    "head_dim": ("up to 64", "up to 128", "up to 256", "wider"),
    "mask": FEATURES["mask"],
    **{name: FEATURES[name] for name in ("dtype", "sink", "softcap", "v_is_k")},
    "score": ("none", "plain", "parameters"),
    "layout": tuple(itertools.product(FEATURES["batch"], ("dense", "padded"))),  # of the batch and of the cache
    "result": ("lse", "partial"),
    "deterministic": (False, True),
    "widths": ("equal", "unequal"),
    "align": ("bottom_right", "top_left"),
}
# The specs of a kind take these in turn. Of two widths, V has the larger unless it is K.
HEAD_DIMS = {
    "up to 64": {"equal": (64, 40, 64), "unequal": ((64, 32), (56, 24), (64, 32))},
    "up to 128": {"equal": (128, 72, 104), "unequal": ((128, 80), (96, 64), (128, 64))},
    "up to 256": {"equal": (256, 136, 200), "unequal": ((192, 128), (256, 72), (160, 96))},
    "wider": {"equal": (512, 328, 512), "unequal": ((576, 512), (448, 264), (576, 512))},
}
MASKS = {"window": {"left": 200, "right": 0}, "band": {"left": 1, "right": 70, "align": "top_left"}}
# Between them these use every variable, operator and function of the grammar.
SCORES = (
    "score - a * abs(q_pos - k_pos)",
    "max(score, -2) * (1 + a) - log(1 + abs(q_pos - k_pos)) / sqrt(1 + head)",
    "min(score, 50) + a * tanh((k_pos - q_pos) / 64) + exp(-b * k_pos)",
)
PLAIN_SCORES = (
    "score * (1 + head / 64) - abs(q_pos - k_pos) / 64",
    "4 * tanh(score / 4) + sqrt(1 + score * score) / 4",
)
# Between them these use every operator and function of the grammar.
CONDITIONS = {
    "documents": {"where": "doc[q_pos] == doc[k_pos]", "labels": ["doc"]},
    "images": {"where": "k_pos <= q_pos or block[q_pos] == block[k_pos] and block[q_pos] > 0", "labels": ["block"]},
    "prefix": {"where": "k_pos <= max(q_pos, prefix[q_pos] - 1)", "labels": ["prefix"]},
    "heads": {"where": "k_pos < 4 or abs(q_pos - k_pos) < 90 * (1 + head % 3) or (k_pos - q_pos) // 300 % 4 == 2"},
    "two labels": {
        "where": "not a[k_pos] or k_pos // b[q_pos] % 2 != 0 and min(-a[q_pos], 5) + b[k_pos] >= -3",
        "labels": ["a", "b"],
    },
}
_LATENT = {"head_dim": {"qk": 576, "v": 512}, "operands": {"v": "k"}}
_SHARED = {"head_dim": 512, "operands": {"v": "k"}}
_BIAS, _EXACT = {"backward": {"bias": True}}, {"backward": {"deterministic": True}}
_PLANNED = {"batch": "varlen", "cache": "paged", "tiler": {"page": 1}, "schedule": {"order": "planned"}}
# Each kind of mask on each family and in each layout: the architecture, what narrows the band, the band, and the rest.
MASKED = (
    ("sm_90a", ["documents"], "causal", {"head_dim": 128, "backward": True}),
    ("sm_90a", ["documents"], "none", {"head_dim": 64, "batch": "varlen", **_EXACT}),
    ("sm_90a", ["images"], "left", {"head_dim": 256, "cache": "padded", "backward": True}),
    ("sm_90a", ["prefix"], "none", {"head_dim": 512, "batch": "varlen", "backward": True}),
    ("sm_90a", ["heads"], "top_left", {"head_dim": 104, "backward": True}),
    ("sm_90a", ["bool"], "none", {"head_dim": 128, "backward": True}),
    ("sm_90a", ["bias"], "causal", {"head_dim": 64, "backward": True}),
    ("sm_90a", ["fp32", "two labels"], "none", {"head_dim": 256, "cache": "padded", **_BIAS}),
    ("sm_90a", ["bias"], "none", _SHARED | _BIAS),
    ("sm_90a", ["bool", "documents"], "window", {"head_dim": {"qk": 192, "v": 128}, **_EXACT}),
    ("sm_90a", ["indices"], "none", _SHARED | {"backward": True}),
    ("sm_90a", ["indices"], "causal", _LATENT | {"batch": "varlen", "backward": True}),
    ("sm_90a", ["indices"], "window", {"head_dim": {"qk": 192, "v": 128}, "cache": "padded", "backward": True}),
    ("sm_90a", ["two labels"], "causal", {"head_dim": 128, **_PLANNED}),
    ("sm_90a", ["bool"], "causal", {"head_dim": 256, "cache": "paged", "decode": True}),
    ("sm_90a", ["fp32"], "band", {"head_dim": 128, "schedule": {"order": "dynamic"}}),
    ("sm_90a", ["heads"], "causal", _LATENT | {"cache": "padded", "decode": True}),
    ("sm_90a", ["indices"], "none", _SHARED | {"cache": "paged"}),
    ("sm_100a", ["documents"], "causal", {"head_dim": 128, "batch": "varlen", "backward": True}),
    ("sm_100a", ["bool", "heads"], "none", {"head_dim": 64, **_EXACT}),
    ("sm_100a", ["bias"], "window", {"head_dim": 256, "cache": "paged", "decode": True}),
    ("sm_100a", ["fp32", "images"], "top_left", {"head_dim": 512, "cache": "padded", **_BIAS}),
    ("sm_100a", ["indices"], "causal", _LATENT | {"batch": "varlen", "cache": "paged"}),
    ("sm_100a", ["indices"], "none", {"head_dim": 128, "backward": True}),
    ("sm_100a", ["bias"], "causal", {"head_dim": 104, **_BIAS}),
    ("sm_100a", ["bool", "prefix"], "left", {"head_dim": 256, "schedule": {"order": "dynamic"}, "backward": True}),
    ("sm_100a", ["indices"], "window", _LATENT | {"batch": "varlen", "backward": True}),
    ("sm_100a", ["two labels"], "causal", {"head_dim": 128, **_PLANNED}),
)
_BANDS = {**MASKS, "none": {}, "causal": {"right": 0}, "left": {"left": 300}, "top_left": {"align": "top_left"}}
_FP16, _HOPPER, _BLACKWELL = {"dtype": "fp16"}, {"arch": "sm_90a", "backward": True}, {"arch": "sm_100a"}
_SIGMOID, _RELU = {"function": "sigmoid"}, {"function": "relu"}
_ALIBI = {"score": SCORES[0], "parameters": ["a"]}
# Each way to weigh without a running maximum, on each family and in each direction: the softmax, and the rest.
WEIGHED = (
    (_SIGMOID | {"offset": 8.3}, _HOPPER | {"head_dim": 64, "mask": "causal"}),
    (_RELU | _ALIBI, _HOPPER | _FP16 | {"head_dim": 64, "batch": "varlen", "mask": CONDITIONS["documents"]}),
    (_RELU | {"offset": 0.5}, _HOPPER | {"head_dim": 128, "mask": {"right": 0, "tensor": "bf16"}}),
    ({"offset": 2, "sink": True}, {"arch": "sm_90a", "head_dim": 128, "mask": "causal"} | _FP16 | _PLANNED),
    (_SIGMOID | {"softcap": 30}, _HOPPER | _FP16 | {"head_dim": 512, "mask": {"tensor": "fp32"}} | _BIAS),
    (_RELU, _HOPPER | _SHARED | {"mask": MASKS["window"], "cache": "padded", "schedule": {"order": "planned"}}),
    ({"offset": 12, "normalize": False}, _HOPPER | {"head_dim": 328}),
    (_SIGMOID | {"offset": 3}, _BLACKWELL | {"head_dim": 128, "mask": "causal", "batch": "varlen", "backward": True}),
    (_RELU, _BLACKWELL | _LATENT | {"cache": "paged", "mask": {"indices": True}}),
    ({"offset": -3, "sink": True}, _BLACKWELL | {"head_dim": 64, "mask": MASKS["window"]}),
    (_RELU | _ALIBI, _BLACKWELL | {"head_dim": 328, "mask": {"tensor": "bf16"}} | _BIAS),
    ({"offset": 2}, {"arch": "sm_103a", "head_dim": 512, "mask": "causal", "backward": True}),
)
_DROPS, _SLOPES = {"dropout": True}, {"score": SCORES[0], "constants": ["a"]}
_TRAINED, _CAUSAL = _BLACKWELL | {"backward": True}, {"mask": "causal"}
_SERVED = {"arch": "sm_90a", "schedule": {"order": "planned"}}
_HALVES, _INTERLEAVED = {"append": {"rotary": "halves"}}, {"append": {"rotary": "interleaved"}}
# What the functions of flash_attn need, on each family and in each direction: the softmax, and the rest.
CALLED = (
    (_DROPS, _HOPPER | {"head_dim": 64, "schedule": {"order": "dynamic"}}),
    (_DROPS | {"sink": True}, _HOPPER | _FP16 | _CAUSAL | {"head_dim": 128, "batch": "varlen"}),
    (_DROPS | _SLOPES, _HOPPER | _SERVED | {"head_dim": 96, "mask": MASKS["window"], "cache": "padded"}),
    (_DROPS | {"normalize": False}, _HOPPER | {"head_dim": 128, "mask": CONDITIONS["documents"], "decode": True}),
    (_DROPS, _HOPPER | _CAUSAL | {"head_dim": 256}),
    (_DROPS | _SLOPES | {"softcap": 30}, _HOPPER | _FP16 | {"head_dim": 512, "batch": "varlen"}),
    (_DROPS | {"offset": 4}, _HOPPER | {"head_dim": 328, "mask": {"tensor": "bf16"}} | _BIAS),
    (_DROPS, _TRAINED | _CAUSAL | {"head_dim": 128}),
    (_DROPS | _SLOPES, _TRAINED | _FP16 | {"head_dim": 64, "batch": "varlen", "schedule": {"order": "planned"}}),
    (_DROPS, _TRAINED | {"head_dim": 512, "mask": MASKS["window"]}),
    (_DROPS | _SLOPES, _TRAINED | {"head_dim": 256, "mask": {"tensor": "bool"}}),
    ({"score": "score * (1 + a)", "constants": ["a"]}, _HOPPER | {"head_dim": 128, "mask": {"indices": True}}),
    ({"score": "score * (1 + a)", "constants": ["a"]}, _TRAINED | {"head_dim": 64, "mask": {"indices": True}}),
    ({}, _SERVED | _CAUSAL | _INTERLEAVED | {"head_dim": 128, "cache": "paged"}),
    (_SLOPES, _SERVED | _FP16 | _HALVES | {"head_dim": 80, "cache": "pooled"}),
    ({}, {"arch": "sm_90a", "cache": "padded", "decode": True, "append": True} | _LATENT),
    ({}, _SERVED | {"head_dim": 256, "mask": MASKS["window"], "batch": "varlen", "cache": "pooled"}),
    ({}, {"arch": "sm_90a", "head_dim": 512, "cache": "pooled"} | _CAUSAL),
    ({}, _BLACKWELL | _HALVES | _CAUSAL | {"head_dim": 64, "cache": "paged", "tiler": {"page": 1}}),
    ({}, _SERVED | _BLACKWELL | _INTERLEAVED | {"head_dim": 128, "cache": "pooled"}),
    ({}, _BLACKWELL | {"head_dim": 256, "mask": MASKS["band"], "batch": "varlen", "cache": "pooled"}),
)
_ORDERS = [{"schedule": {"order": order}} for order in ("dynamic", "planned")]
_FULL_DECODE = {"work": ({}, {"decode": True, "tiler": {"q": 64}}, *_ORDERS)}
_PLAIN = {"pattern": ({},) * 2, "weights": ({},) * 2}
_THIN = {
    "work": ({"decode": True}, {"decode": True} | _ORDERS[0], *[{"tiler": {"q": 16}} | _ORDERS[1]] * 2),
} | _PLAIN
_FP8_PV = {  # with which P V runs in FP8 too
    "head_dim": (256, 256, 208, {"qk": 80, "v": 240}),
    "work": [{"tiler": {"kv": 128}} | order for order in ({}, *_ORDERS)],
} | _PLAIN
# An architecture for each forward family, and the values in which it differs from those below. In four specs, each kind
# of FP8 meets every value there.
FP8_FAMILIES = {
    "sm90": ("sm_90a", {"head_dim": (64, 128, 256, {"qk": 208, "v": 80})} | _FULL_DECODE),
    "sm90_wide": ("sm_90a", {"head_dim": (512, 512, 336, _LATENT["head_dim"])} | _FULL_DECODE),
    "sm90_thin": ("sm_90a", {"head_dim": (48, 128, {"qk": 208, "v": 80}, _LATENT["head_dim"])} | _THIN),
    "sm100": ("sm_100a", {"head_dim": (80, 128, 256, _LATENT["head_dim"])}),
}
FP8_FEATURES = {name: values for name, values in FEATURES.items() if name not in ("head_dim", "decode")} | {
    "cache": (*FEATURES["cache"], "pooled"),
    "work": ({}, {"decode": True}, *_ORDERS),
    "pattern": ({}, CONDITIONS["documents"], {"tensor": "fp32"}, {"indices": True}),
    "weights": ({}, {}, _DROPS, {"offset": 2}),
}


def pairs_in(choices):
    return {pair for choice in choices for pair in itertools.combinations(choice.items(), 2)}


def all_pairs(features=FEATURES):
    both = itertools.combinations(features.items(), 2)
    return {((a, x), (b, y)) for (a, xs), (b, ys) in both for x in xs for y in ys}


@functools.cache
def choices(arch):
    return _covering(FEATURES, all_pairs(), arch)


@functools.cache
def backward_choices():
    return _covering(BACKWARD_FEATURES, backward_pairs(), 7, _possible)  # a seed that gets there soon


def backward_pairs():
    return {pair for pair in all_pairs(BACKWARD_FEATURES) if (pair[0], pair[1][0]) != (("mask", "none"), "align")}


def _possible(choice):
    """With no mask there is nothing to align, and 576/512 needs V to be K."""
    latent = (choice["head_dim"], choice["widths"]) == ("wider", "unequal")
    kept = {name: value for name, value in choice.items() if (name, choice["mask"]) != ("align", "none")}
    return kept | {"v_is_k": choice["v_is_k"] or latent}


def _covering(features, wanted, seed, possible=dict):
    """One spec for each head dim and mask, which is the fewest that can do. Hill climbing picks the other values."""
    seeded = random.Random(seed)
    free = list(features)[2:]
    rows = [
        {"head_dim": head_dim, "mask": mask} | {name: seeded.choice(features[name]) for name in free}
        for head_dim, mask in itertools.product(features["head_dim"], features["mask"])
    ]
    missing = len(wanted - pairs_in(map(possible, rows)))
    while missing:
        row, name = seeded.choice(rows), seeded.choice(free)
        before, row[name] = row[name], seeded.choice(features[name])
        now = len(wanted - pairs_in(map(possible, rows)))
        if now > missing and seeded.random() > 0.01:  # a rare step down leads out of a dead end
            row[name] = before
        else:
            missing = now
    return list(map(possible, rows))


def spec(arch, choice, index):
    softmax = {"lse": {}, "no lse": {"lse": False}, "partial": {"normalize": False}}[choice["result"]]
    if choice["sink"]:
        softmax["sink"] = True
    if choice["softcap"]:
        softmax["softcap"] = (30, 5)[index % 2]
    if choice["score"]:
        softmax |= {"score": SCORES[index % 3], "parameters": ["a", "b"] if index % 3 == 2 else ["a"]}
    latent = choice["v_is_k"] and choice["head_dim"] == 512 and choice["decode"]
    return {
        "arch": arch,
        "head_dim": {"qk": 576, "v": 512} if latent else choice["head_dim"],
        "mask": MASKS.get(choice["mask"], choice["mask"]),
        **{name: choice[name] for name in ("dtype", "batch", "cache", "decode")},
        **({"operands": {"v": "k"}} if choice["v_is_k"] else {}),
        "softmax": softmax,
    }


def backward_spec(choice, index):
    batch, cache = choice["layout"]
    others = {"batch": batch, "cache": cache, "decode": False, "score": choice["score"] == "parameters"}
    values = spec("sm_90a", choice | others, index)
    if choice["score"] == "plain":
        values["softmax"]["score"] = PLAIN_SCORES[index % 2]
    kinds = [(each["head_dim"], each["widths"]) for each in backward_choices()]
    dims = HEAD_DIMS[choice["head_dim"]][choice["widths"]][kinds[:index].count(kinds[index])]
    if choice["widths"] == "unequal":
        dims = dict(zip(("qk", "v"), dims if choice["v_is_k"] else dims[::-1], strict=True))
    if choice["mask"] != "none":
        values["mask"] = MASKS.get(choice["mask"], {"right": 0}) | {"align": choice["align"]}
    return values | {"head_dim": dims, "backward": {"deterministic": True} if choice["deterministic"] else True}


def backward_specs():
    return {
        f"sweep_gradients_{index:02}": yaml.safe_dump(backward_spec(choice, index), sort_keys=False)
        for index, choice in enumerate(backward_choices())
    }


def dealt_spec(arch, choice, index):
    """A spec again, with its tiles dealt on the GPU. Every other paged cache has pages of any size."""
    values = spec(arch, choice, index)
    if choice["cache"] == "paged" and index % 2:
        values["tiler"] = {"page": 1}
    if choice["batch"] == "dense" and index % 3:
        return values | {"schedule": {"order": "dynamic"}}
    return values | {"decode": False, "schedule": {"order": "planned"}}


def specs():
    """Each spec's text, by name."""
    values = {f"{arch}_{i:02}": spec(arch, choice, i) for arch in ARCHS for i, choice in enumerate(choices(arch))}
    for arch in ARCHS:
        values |= {f"dealt_{arch}_{i:02}": dealt_spec(arch, choice, i) for i, choice in enumerate(choices(arch))}
    return {f"sweep_{name}": yaml.safe_dump(each, sort_keys=False) for name, each in values.items()}


def mask_spec(index):
    """The type and the softmax are drawn. With `indices`, a score cannot use k_pos."""
    arch, kinds, band, rest = MASKED[index]
    seeded = random.Random(f"masks {index}")
    dtype, mask = seeded.choice(FEATURES["dtype"]), dict(_BANDS[band])
    for kind in kinds:
        tensor = {"tensor": dtype if kind == "bias" else kind}
        mask |= CONDITIONS.get(kind) or ({"indices": True} if kind == "indices" else tensor)
    score = {"score": PLAIN_SCORES[1]} if "indices" in mask else {"score": SCORES[index % 2], "parameters": ["a"]}
    result = {"normalize": False} if "backward" in rest or index % 2 else {"lse": False}
    softmax = {}
    for chance, feature in [(0.4, {"sink": True}), (0.25, {"softcap": 30}), (0.2, score), (0.25, result)]:
        softmax |= feature if seeded.random() < chance else {}
    return {"arch": arch, "dtype": dtype, **rest, "mask": mask, "softmax": softmax}


def mask_specs():
    return {f"sweep_masks_{i:02}": yaml.safe_dump(mask_spec(i), sort_keys=False) for i in range(len(MASKED))}


def fp8_spec(arch, kind, choice, index):
    values = spec(arch, choice | {"decode": False}, index) | kind | choice["work"]
    values["softmax"] |= choice["weights"]
    pages = {"tiler": values.get("tiler", {}) | {"page": 1}} if choice["cache"] == "paged" and index % 2 else {}
    return values | pages | {"mask": _BANDS[choice["mask"]] | choice["pattern"]}


def _fp8_group(family, kind, arch, own):
    """Each feature's values are dealt to the four specs at random, and swapped until all four are accepted."""
    seeded = random.Random(f"{family} {kind}")
    dealt = {name: seeded.sample((each * 2)[:4], 4) for name, each in (FP8_FEATURES | own).items()}
    for _ in range(1000):
        group = [fp8_spec(arch, kind, {name: each[i] for name, each in dealt.items()}, i) for i in range(4)]
        if (refused := next((i for i in range(4) if not try_plan(group[i])), None)) is None:
            return group
        values, other = dealt[seeded.choice(list(dealt))], seeded.randrange(4)
        values[refused], values[other] = values[other], values[refused]
    raise AssertionError(f"{family} refuses some feature with {kind}")


@functools.cache
def fp8_specs():
    groups = {
        family: [each for kind in FP8_KINDS for each in _fp8_group(family, kind, *setting)]
        for family, setting in FP8_FAMILIES.items()
    }
    groups["pv"] = _fp8_group("pv", FP8_KINDS[1], "sm_90a", _FP8_PV)
    return {
        f"sweep_fp8_{family}_{i:02}": yaml.safe_dump(each, sort_keys=False)
        for family, group in groups.items()
        for i, each in enumerate(group)
    }


def _listed_specs(kind, rows):
    values = ({"dtype": "bf16", **rest, "softmax": softmax} for softmax, rest in rows)
    return {f"sweep_{kind}_{i:02}": yaml.safe_dump(each, sort_keys=False) for i, each in enumerate(values)}


weight_specs = functools.partial(_listed_specs, "weights", WEIGHED)
call_specs = functools.partial(_listed_specs, "calls", CALLED)
LISTINGS = {
    "gradients": backward_specs,
    "masks": mask_specs,
    "weights": weight_specs,
    "calls": call_specs,
    "fp8": fp8_specs,
}


def write(name, folder):
    path = folder / f"{name}.yaml"
    path.write_text(LISTINGS.get(name.split("_")[1], specs)()[name])
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    kind = parser.add_mutually_exclusive_group()
    for name, listing in LISTINGS.items():
        flag = "--backward" if name == "gradients" else f"--{name}"
        kind.add_argument(flag, action="store_const", dest="listing", const=listing)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in (arguments.listing or specs)():
        write(name, arguments.folder)
