"""Cases about how a backward module divides its work, and the scratch that it takes for that."""

import math
import random
from itertools import product

from fmhagen.runtime.call import masks
from fmhagen.runtime.call.tensors import DTYPES
from fmhagen.runtime.interface import Interface, Sizes
from fmhagen.verify.gradient_trial import GradientTrial
from fmhagen.verify.trial import Trial

LONG = 2**17  # tokens
SCRATCH_BYTES, SCRATCH_TIMES_INPUTS = 10**9, 4


def few_ctas(trial: GradientTrial) -> None:
    """Each CTA takes job after job, and a job that waits for another may find it on its own CTA."""
    tile_q, tile_kv = trial.interface.tile_q, trial.interface.tile_kv
    square = 3 * max(tile_q, tile_kv) + 9
    for inputs in (
        trial.inputs(square, square, batch=2, heads=(6, 2)),
        trial.ragged([5 * tile_q + 1, 0, 3, tile_q], [tile_kv - 3, 9, 4 * tile_kv + 1, 0], heads=(3, 3)),
    ):
        arguments = trial.lay_out(inputs)
        expected = trial.pose(inputs, arguments)
        for ctas in (1, 2, 3):
            trial.judge(arguments, expected, f"{inputs}, ctas {ctas}", ctas)


def few_key_tiles(trial: GradientTrial) -> None:
    """Too few to fill the GPU, so a large group of heads may be divided among CTAs, which all add to dK and dV."""
    tile_kv, seq = trial.interface.tile_kv, trial.size(600, 70)
    for rows, keys, heads in [
        ([seq], [tile_kv - 9], (64, 1)),
        ([seq], [seq], (37, 1)),
        ([seq // 2, 5, 0], [2 * tile_kv + 1, 1, 70], (22, 2)),
    ]:
        inputs = trial.ragged(rows, keys, heads)
        arguments = trial.lay_out(inputs)
        expected = trial.pose(inputs, arguments)
        for ctas in (None, 7, 30):
            label = trial.label(inputs, "", {"ctas": ctas})
            trial.judge(arguments, expected, label, ctas)
            same = trial.same(trial.call(arguments, ctas), trial.call(arguments, ctas))
            trial.require(same, f"{label}: a second call gave different bits")
            trial.check_guards(label)


def many_strips(trial: GradientTrial) -> None:
    """Over 2,048 strips of 128 rows of a head, or 16,384 squares of their scores.

    A module that stores its scores takes those in five chunks or more, and a KV head's rows lie in several.
    An emulated one gets enough for three.
    """
    seeded = random.Random(0)
    count, group = trial.size(100, 30), 9
    rows, keys = ([seeded.choice([0, 1, 77, 128, 129, 130, 130]) for _ in range(count)] for _ in range(2))
    trial.check(trial.ragged(rows, keys, heads=(2 * group, 2)))
    trial.check(trial.inputs(trial.size(4500, 2100), 300, heads=(64, 1)), ctas=trial.size(1000, 100))
    trial.check(trial.inputs(130, 130, batch=trial.size(7, 1), heads=(trial.size(150, 6), 2)), ctas=3)
    if not trial.emulated:
        trial.check(trial.inputs(1200, 12000, heads=(18, 2)))


def scratch_size(trial: Trial) -> None:
    """Worked out from the module's declarations, at sizes that are never run."""
    for batch, (heads_q, heads_kv) in product((1, 128), [(1, 1), (32, 8), (128, 1), (64, 64)]):
        seq = LONG // batch
        sizes = {"batch": batch, "heads_q": heads_q, "heads_kv": heads_kv, "chosen": 2048, "splits": 1}
        sizes |= dict.fromkeys(("seq_q", "seq_k", "positions"), seq) | dict.fromkeys(("tokens_q", "tokens_k"), LONG)
        sizes |= {
            "page_size": 64,
            "max_pages": seq // 64,
            "pages": LONG // 64,
            "q_scales": 1,
            "k_scales": 1,
            "v_scales": 1,
        }
        masked = "attn_mask" in trial.declared.arguments
        for mask in product((1, batch), (1, heads_q), (1, seq)) if masked else [()]:
            every = trial.declared.with_scratch(sizes | dict(zip(masks.DIMS, mask, strict=False)), 132)
            scratch, inputs = (bytes_of(trial.declared, role, every) for role in ("scratch", "input"))
            trial.checks += 1
            trial.require(
                scratch < SCRATCH_BYTES + SCRATCH_TIMES_INPUTS * inputs,
                f"batch {batch}, {LONG} tokens, heads {heads_q}/{heads_kv}{f', attn_mask {(*mask, seq)}' * masked}: "
                f"{scratch:,} bytes of scratch for {inputs:,} of inputs",
            )


def bytes_of(interface: Interface, role: str, sizes: Sizes) -> int:
    arguments = [argument for argument in interface.arguments.values() if argument.role == role]
    return sum(math.prod(argument.shape(sizes)) * DTYPES[argument.dtype].itemsize for argument in arguments)
