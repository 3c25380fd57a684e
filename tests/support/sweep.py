"""Seeded specs in which every value of each feature meets every value of every other, on both architectures.

`python -m tests.support.sweep FOLDER` writes them, to compile and verify like any others.
"""

import functools
import itertools
import random
import sys
from pathlib import Path

import yaml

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
MASKS = {"window": {"left": 200, "right": 0}, "band": {"left": 1, "right": 70, "align": "top_left"}}
# Between them these use every variable, operator and function of the grammar.
SCORES = (
    "score - a * abs(q_pos - k_pos)",
    "max(score, -2) * (1 + a) - log(1 + abs(q_pos - k_pos)) / sqrt(1 + head)",
    "min(score, 50) + a * tanh((k_pos - q_pos) / 64) + exp(-b * k_pos)",
)


def pairs_in(choices):
    return {pair for choice in choices for pair in itertools.combinations(choice.items(), 2)}


def all_pairs():
    features = itertools.combinations(FEATURES.items(), 2)
    return {((a, x), (b, y)) for (a, xs), (b, ys) in features for x in xs for y in ys}


@functools.cache
def choices(arch):
    """One spec for each head dim and mask, which is the fewest that can do. Hill climbing picks the other values."""
    seeded, wanted = random.Random(arch), all_pairs()
    free = list(FEATURES)[2:]
    rows = [
        {"head_dim": head_dim, "mask": mask} | {name: seeded.choice(FEATURES[name]) for name in free}
        for head_dim, mask in itertools.product(FEATURES["head_dim"], FEATURES["mask"])
    ]
    missing = len(wanted - pairs_in(rows))
    while missing:
        row, name = seeded.choice(rows), seeded.choice(free)
        before, row[name] = row[name], seeded.choice(FEATURES[name])
        now = len(wanted - pairs_in(rows))
        if now > missing and seeded.random() > 0.01:  # a rare step down leads out of a dead end
            row[name] = before
        else:
            missing = now
    return rows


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


def specs():
    """Each spec's text, by name."""
    return {
        f"sweep_{arch}_{index:02}": yaml.safe_dump(spec(arch, choice, index), sort_keys=False)
        for arch in ARCHS
        for index, choice in enumerate(choices(arch))
    }


def write(name, folder):
    path = folder / f"{name}.yaml"
    path.write_text(specs()[name])
    return path


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in specs():
        write(name, Path(sys.argv[1]))
