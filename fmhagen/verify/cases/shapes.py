"""Cases about lengths, batches and head counts."""

import random

from fmhagen.verify.trial import Trial
from fmhagen.verify.visibility import chooses_keys


def whole_tiles(trial: Trial) -> None:
    """One tile, then enough KV tiles to go round every pipeline more than once."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    trial.check(trial.inputs(tile_q, tile_kv, heads=(1, 1)))
    trial.check(trial.inputs(tile_q, 2 * tile_kv, heads=(1, 1)))
    trial.check(trial.inputs(2 * tile_q, 7 * tile_kv, batch=2))


def ragged(trial: Trial) -> None:
    """Lengths that end inside a tile. `out` has a margin in every dimension, which must stay untouched."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    lengths = [(1, 1), (1, 777), (777, 1), (127, 129), (129, 127), (300, 777), (777, 300), (777, 777)]
    for seq_q, seq_k in [*lengths, (tile_q + 1, tile_kv - 1), (tile_q - 1, 2 * tile_kv + 1)]:
        inputs = trial.inputs(seq_q, seq_k, batch=2)
        arguments = trial.lay_out(inputs)
        arguments["out"] = trial.with_margins(trial.out_shape(arguments), trial.out_dtype)
        trial.check(inputs, arguments=arguments)


def many_tiles(trial: Trial) -> None:
    """More tiles than CTAs, with odd and even KV steps, so that barriers change phase from one tile to the next."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    trial.check(trial.inputs(2 * tile_q + 9, 2 * tile_kv + 5, heads=(3, 3)), ctas=2)
    trial.check(trial.inputs(3 * tile_q + 9, tile_kv + 5, batch=2, heads=(2, 1)), ctas=3)
    trial.check(trial.ragged([70, 3, 0, 70, 41], [50, 0, 9, 1, 50], heads=(3, 1)), ctas=2)
    seq = trial.size(2100, 4 * tile_q + 9)
    trial.check(trial.inputs(seq, seq, batch=4, heads=(10, 5)))
    if not trial.emulated:
        trial.check(trial.inputs(700, 9000, batch=3, heads=(7, 7)))  # more K and V than a scheduler keeps in L2


def random_shapes(trial: Trial) -> None:
    """Seeded shapes and CTA counts, for the corners of a tile scheduler that nobody thought of."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    tile_q = 4 if chooses_keys(trial.interface) else tile_q  # where each token is a tile
    seeded = random.Random(0)
    for _ in range(24):
        heads_kv, group, batch = seeded.randint(1, 5), seeded.randint(1, 3), seeded.randint(1, 3)
        rows, keys = ([seeded.randint(1, 6 * tile) for _ in range(batch)] for tile in (tile_q, tile_kv))
        trial.check(trial.ragged(rows, keys, (heads_kv * group, heads_kv)), ctas=seeded.choice([2, 3, 4, 7, 16, 1000]))


def few_queries(trial: Trial) -> None:
    """A step of decoding. There are enough keys for a long window to leave some out."""
    keys = 1500 + min(trial.interface.mask.left or 0, 2**14)
    for seq_q, heads in [(1, (32, 8)), (1, (128, 1)), (2, (16, 8)), (3, (9, 3)), (5, (20, 1)), (4, (64, 1))]:
        trial.check(trial.ragged([seq_q, 1, seq_q], [keys, 77, keys - 300], heads))


def grouped_heads(trial: Trial) -> None:
    for heads in [(9, 3), (32, 4), (64, 1)]:
        trial.check(trial.inputs(150, 200, batch=2, heads=heads))
    trial.refuses("heads 3/2", ["3", "2"], trial.lay_out(trial.inputs(8, 8, heads=(3, 2))))


def empty(trial: Trial) -> None:
    for inputs in (trial.inputs(0, 70), trial.inputs(70, 0), trial.inputs(0, 0), trial.inputs(70, 70, batch=0)):
        trial.check(inputs)
    no_keys = trial.inputs(70, 0, batch=2)
    trial.check(no_keys, "no capacity", trial.lay_out(no_keys, spare=0))


def large_extents(trial: Trial) -> None:
    """A batch that a grid's second dimension cannot hold, if its pages fit in 2 GB, and very many keys."""
    batch = min(2**16 + 1, 2**30 // ((trial.interface.page or 1) * trial.interface.head_dim_qk))
    trial.check(trial.inputs(2, 3, batch, heads=(1, 1)))
    trial.check(trial.inputs(40, 2**17 + 77, heads=(2, 1)))
