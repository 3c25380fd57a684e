"""Cases about lengths and page numbers. These live on the GPU, where nothing can refuse them."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from torch.nn.functional import pad

from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.inputs import Arguments, Inputs, integers
from fmhagen.verify.trial import Trial
from fmhagen.verify.visibility import labels_of

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def lengths(trial: Trial) -> None:
    """Sequences of different lengths with empty ones among them, then more sequences than a CTA has threads."""
    trial.check(trial.ragged([0, 200, 130, 0], [0, 200, 130, 0]))
    trial.check(trial.ragged([3, 200, 0, 130, 1], [777, 0, 40, 1, 129], heads=(4, 2)), ctas=3)
    seeded = random.Random(0)
    for batch, longest in [(70, 2 * trial.interface.tile_q + 9), (1500, 9)]:
        rows, keys = ([seeded.randint(0, longest) for _ in range(batch)] for _ in range(2))
        trial.check(trial.ragged(rows, keys, heads=(2, 1)))


def short_sequences(trial: ForwardTrial) -> None:
    """Tiles of a step or two with rows for only some of the teams, many to a CTA, among longer ones."""
    for rows, keys in ((16, 16), (65, 40), (129, 150), (197, 197), (260, 77)):
        trial.check(trial.inputs(rows, keys, batch=trial.size(9, 2), heads=(4, 2)), ctas=2)
    seeded = random.Random(1)
    tokens = [seeded.choice([1, 20, 64, 65, 130, 200, 420]) for _ in range(trial.size(40, 6))]
    trial.check(trial.ragged(tokens, tokens, heads=(3, 3)), ctas=3)


def mixed_steps(trial: ForwardTrial) -> None:
    """What a server sends: prefills, chunks, speculative steps, decodes and empty slots, some long enough to split."""
    long, seeded = trial.size(9000, 900), random.Random(2)
    decodes = [seeded.randint(1, 700) for _ in range(trial.size(45, 3))]
    steps = [
        ([300, 0, 70, 5, 1, 0, *[1] * len(decodes)], [300, 0, long // 3, long // 2, long, 50, *decodes]),
        ([1, 8, 9, 0], [long, long - 1, long // 2, long]),
        ([130], [long]),
        ([1, 0, 200, *[1] * trial.size(29, 2)], [300, 20, 200, *range(trial.size(29, 2))]),  # too few and short to plan
    ]
    for (rows, keys), heads in zip(steps, [(4, 2), (7, 1), (6, 2), (4, 2)], strict=True):
        inputs = trial.ragged(rows, keys, heads=heads)
        for ctas in (None, 5, 24):
            trial.check(inputs, ctas=ctas)


def wrong_lengths(trial: Trial) -> None:
    """A length is clamped to the cache. NaN surrounds the cache, so a read outside it shows."""
    capacity = 3 * (trial.interface.page or 67)
    given = [-5, capacity + 1, 20, capacity + 1000, INT_MAX, INT_MIN]
    inputs = trial.ragged([70] * len(given), [min(max(length, 0), capacity) for length in given])
    arguments = trial.lay_out(inputs, trial.among_nan, spare=0)
    trial.check(inputs, f"seqlens_k {given}", arguments | {"seqlens_k": integers(given, trial.device)})


def wrong_offsets(trial: ForwardTrial) -> None:
    """An entry of cu_seqlens is clamped to its tensor, and an end before its start makes an empty sequence."""
    clamped_offsets(trial)
    _rows_of_no_sequence(trial, trial.ragged([100, 200], [100, 200]))
    if "cu_seqlens_k" in trial.interface.tensors:
        _keys_that_end_before_they_start(trial)

    # Such sequences write the same rows, so only the memory around the results can be checked.
    given = [0, 290, 5, INT_MAX, -9, 300, 0]
    arguments = trial.lay_out(trial.inputs(50, 50, batch=6), trial.among_nan)
    arguments["out"] = trial.with_margins(trial.out_shape(arguments), trial.out_dtype)
    trial.call(arguments | offsets(trial, given))
    trial.check_guards(f"cu_seqlens {given}")


def offsets(trial: Trial, given: Sequence[int]) -> Arguments:
    names = [name for name in ("cu_seqlens_q", "cu_seqlens_k") if name in trial.interface.tensors]
    return dict.fromkeys(names, integers(given, trial.device))


def clamped_offsets(trial: Trial) -> None:
    inputs = trial.ragged([100, 200], [100, 200])
    for given in ([-7, 100, 301], [INT_MIN, 100, INT_MAX]):
        trial.check(inputs, f"cu_seqlens {given}", trial.lay_out(inputs, trial.among_nan) | offsets(trial, given))


def _rows_of_no_sequence(trial: ForwardTrial, inputs: Inputs) -> None:
    arguments = trial.lay_out(inputs)
    arguments["q"] = pad(arguments["q"], (0, 0, 0, 0, 10, 10), value=math.nan)
    if "indices" in arguments:
        arguments["indices"] = pad(arguments["indices"], (0, 0, 10, 10))
    arguments["cu_seqlens_q"] += 10
    out, *statistics = trial.call(arguments)
    label = f"{inputs}, between rows of no sequence"
    trial.judge(inputs, trial.normalized([[out[:, 10:-10], *(t[..., 10:-10] for t in statistics)]], label), label)


def _keys_that_end_before_they_start(trial: Trial) -> None:
    inputs = trial.ragged([70, 70, 70], [150, 0, 200])
    for tensor in (inputs.k, inputs.v, *(inputs.others[name] for name in labels_of(trial.interface))):
        tensor[0, 100:150] = tensor[2, :50]  # the two sequences share these
    given = [0, 150, 100, 300]
    arguments = trial.lay_out(replace(inputs, keys=[100, 0, 200])) | {"cu_seqlens_k": integers(given, trial.device)}
    trial.check(inputs, f"cu_seqlens_k {given}", arguments)


def pages(trial: Trial) -> None:
    """Pages larger than the kernel's own, and sequences that share all of theirs."""
    page = trial.interface.page or 1
    inputs = trial.ragged([70, 1, 9], [777, 3 * page, page + 1], heads=(4, 2))
    for size in (2 * page, 3 * page, 16 * page):
        trial.check(inputs, f"pages of {size}", trial.lay_out(inputs, page_size=size))
    if page > 1:
        trial.refuses("a wrong page size", ["k"], trial.lay_out(inputs, page_size=page + 1))

    for tensor in (inputs.k, inputs.v):
        tensor[1:] = tensor[0]
    arguments = trial.lay_out(inputs)
    arguments["page_table"] = arguments["page_table"][:1].expand(3, -1)
    trial.check(inputs, "shared pages", arguments)


def wrong_pages(trial: Trial) -> None:
    """A page number out of range reads as a page of zeros, also where it would wrap round to a real page."""
    page = trial.interface.page or 1
    inputs = trial.inputs(70, 9 * page - 3 * (page > 3), batch=2)
    arguments = trial.lay_out(inputs, trial.among_nan)
    count = len(arguments["k"])
    for name in {"k", "v"} & arguments.keys():  # page -1 too must be NaN, however large a page is
        arguments[name] = trial.among_nan(pad(arguments[name], (0, 0, 0, 0, 0, 0, 1, 0), value=math.nan))[1:]
    numbers = [
        -1,
        count,
        count + 1,
        min(2**32 // page // 2 + 1, INT_MAX),
        min(2**32 // page + 1, INT_MAX),
        INT_MAX,
        INT_MIN,
    ]
    for place, number in enumerate(numbers, start=2):
        arguments["page_table"][place % 2, place] = number
        for tensor in (inputs.k, inputs.v):
            tensor[place % 2, place * page : (place + 1) * page] = 0
    trial.check(inputs, f"page numbers {numbers}", arguments)
