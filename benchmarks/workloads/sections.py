"""The rows of each section, and who competes in them."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from benchmarks.grid import CUDNN, FA4, OURS
from benchmarks.workloads.case import TORCH, Case, Group, Row

K = 1024
BOTH = (FA4, TORCH)


def _row(label: str, case: Case, peers: tuple[str, ...] = (), held: bool = False) -> Row:
    return Row(label, {OURS: case}, peers, held)


def _step(*groups: tuple[int, int, int]) -> Case:
    return Case(tuple(Group(*group) for group in groups))


def _dense(batch: int, heads: int, tokens: int, head_dim: int, causal: bool = False, keys: int = 0) -> Case:
    return Case((Group(batch, tokens, keys or tokens),), "dense", (heads, heads), head_dim, causal)


def _usual(head_dim: int, causal: bool, tokens: int) -> Case:
    """A shape of the dense grid: 32k tokens a batch, and heads x head_dim = 2048."""
    return _dense(32 * K // tokens, 2048 // head_dim, tokens, head_dim, causal)


def _random_step(seed: int, sequences: int, chunks: int) -> Case:
    """Decodes at 64 to 16k keys, even on a log scale, with some chunks of prefill among them."""
    draw = random.Random(seed)
    queries = [draw.randint(16, K) for _ in range(chunks)] + [1] * (sequences - chunks)
    draw.shuffle(queries)
    return _step(*((1, count, count + int(2 ** draw.uniform(6, 14))) for count in queries))


MIXED = _step((1, 512, 512), (63, 1, 4 * K))
_SMALL_MIXED = _step((1, 512, 2 * K), (31, 1, 2 * K))
_PREFILLS = _step((2, 4 * K, 4 * K))
_FEW_DECODES = _step((8, 1, 300))
_ONE_LONG = _step((1, 1, 32 * K), (32, 1, K))

STEPS = [
    _row("a prefill of 512 and 63 decodes at 4k", MIXED, BOTH),
    _row("a prefill of 2048 and 127 decodes at 2k", _step((1, 2 * K, 2 * K), (127, 1, 2 * K)), BOTH),
    _row("a prefill of 8192 and 32 decodes at 2k", _step((1, 8 * K, 8 * K), (32, 1, 2 * K)), BOTH),
    _row("a chunk of 512 at 16k and 200 decodes at 1k", _step((1, 512, 16 * K), (200, 1, K)), BOTH),
    _row("32 sequences of 4 queries at 4k", _step((32, 4, 4 * K)), BOTH),
    _row("32 sequences of 5 queries at 4k", _step((32, 5, 4 * K)), BOTH),
    _row("8 queries at 32k", _step((1, 8, 32 * K)), BOTH),
    _row("one decode at 32k and 32 at 1k", _ONE_LONG, BOTH),
    _row("8 decodes at 300", _FEW_DECODES, BOTH),
    _row("256 decodes at 135", _step((256, 1, 135)), BOTH),
    _row("64 decodes at 2k", _step((64, 1, 2 * K)), BOTH),
    _row("two prefills of 4096", _PREFILLS, BOTH),
]


def _mixed_with(heads: tuple[int, int], head_dim: int) -> Row:
    case = replace(MIXED, heads=heads, head_dim=head_dim)
    return _row(f"the first step, {heads[0]}/{heads[1]} heads, d{head_dim}", case, (TORCH,) if head_dim <= 256 else ())


def _latent(case: Case) -> Case:
    return replace(case, heads=(128, 1), head_dim=576, v_in_k=512, page=64)


def _mla(label: str, case: Case) -> Row:
    return _row(f"MLA, {label}", _latent(case))


# These show whether the tuning holds away from the twelve steps.
FURTHER_STEPS = [
    _mixed_with((64, 8), 64),
    _mixed_with((16, 16), 128),
    _mixed_with((8, 4), 256),
    _mixed_with((28, 4), 128),
    _row("96 decodes of random lengths", _random_step(0, 96, chunks=0), (FA4,)),
    _row("3 chunks and 61 decodes of random lengths", _random_step(1, 64, chunks=3), (FA4,)),
    _row("a prefill of 512 among 255 empty slots", _step((100, 0, 0), (1, 512, 512), (155, 0, 0)), BOTH),
    _row("8 decodes at 4k and 248 empty slots", _step((8, 1, 4 * K), (248, 0, 0)), BOTH),
    _row("8 decodes at 300, a table 128k wide", replace(_FEW_DECODES, table_keys=128 * K), BOTH),
    _row("one decode at 32k and 32 at 1k, a table 128k wide", replace(_ONE_LONG, table_keys=128 * K), BOTH),
    _row("two prefills of 4096, `num_splits=1`", replace(_PREFILLS, num_splits=1), BOTH),
    _row("the first step, `num_splits=4`", replace(MIXED, num_splits=4), BOTH),
    *(_row(f"the first step, pages of {page}", replace(MIXED, page=page), BOTH) for page in (1, 24)),
    _mla("16 decodes at 4k", _step((16, 1, 4 * K))),
    *(_mla(f"16 sequences of {queries} queries at 4k", _step((16, queries, 4 * K))) for queries in (4, 5)),
    _mla("a chunk of 512 and 31 decodes at 2k", _SMALL_MIXED),
    _mixed_with((32, 4), 512),
]


def _short(batch: int, heads: int, tokens: int, head_dim: int, causal: bool = False, keys: int = 0) -> Row:
    label = f"{batch} of {tokens} tokens{f' on {keys} keys' * bool(keys)}, {heads} heads, d{head_dim}"
    return _row(label + ", causal" * causal, _dense(batch, heads, tokens, head_dim, causal, keys), (TORCH,))


def _ragged(batch: int, heads: int, fewest: int, most: int, head_dim: int) -> Row:
    draw, equal = random.Random(0), fewest == most
    lengths = [most] if equal else [draw.randint(fewest, most) for _ in range(batch)]
    groups = tuple(Group(batch // len(lengths), length, length) for length in lengths)
    label = f"ragged: {batch} of {most if equal else f'{fewest} to {most}'} tokens, {heads} heads, d{head_dim}"
    return _row(label, Case(groups, "ragged", (heads, heads), head_dim, causal=False), (TORCH,))


SHORT = [
    _short(256, 12, 50, 64),
    _short(4096, 5, 25, 64),
    _short(8192, 8, 16, 40),
    _short(32, 16, 256, 72),
    _short(64, 12, 197, 64),
    _short(16, 8, 4096, 40, keys=77),
    _ragged(256, 16, 64, 64, 80),
    _ragged(512, 12, 8, 60, 64),
    _ragged(4096, 12, 20, 20, 64),
]
FURTHER_SHORT = [
    _short(64, 12, 300, 64),
    _short(128, 16, 128, 128, causal=True),
    _short(32, 16, 729, 72),
    _short(32, 16, 729, 80),
    _ragged(128, 12, 30, 500, 64),
]


def _pairs(*sizes: int) -> list[Sequence[int]]:
    return [(size, size + 1) for size in sizes]


def _sweep(title: str, case_at: Callable[[int], Case], runs: Iterable[Sequence[int]]) -> dict[str, list[Row]]:
    """Each run of neighbouring sizes is a row, so that neighbours are timed in turn."""
    return {title: [Row(f"{title}: {run[0]} to {run[-1]}", {str(n): case_at(n) for n in run}) for run in runs]}


def _unpaged(group: tuple[int, int, int]) -> Case:
    return replace(_step(group), layout="dense")


_QUERIES = [range(1, 10), *_pairs(16, 32, 48, 64, 96, 128, 192, 256, 384)]

SWEEPS = {
    **_sweep("queries, 32 paged sequences at 4k", lambda n: _step((32, n, 4 * K)), _QUERIES),
    **_sweep("queries, 32 dense sequences at 4k", lambda n: _unpaged((32, n, 4 * K)), _QUERIES),
    **_sweep("queries, 2 paged sequences at 16k", lambda n: _step((2, n, 16 * K)), _pairs(4, 16, 32, 64, 128, 256)),
    **_sweep("keys, 32 paged decodes", lambda n: _step((32, 1, n)), _pairs(64, 128, 256, 512, K, 4 * K)),
    **_sweep("keys, one dense decode", lambda n: _unpaged((1, 1, n)), _pairs(128, 320, 512, 640, K, 8 * K)),
    **_sweep("tokens, batch 256, 12 heads, d64", lambda n: _dense(256, 12, n, 64), _pairs(32, 64, 128, 192, 256)),
    **_sweep("batch, paged decodes at 2k", lambda n: _step((n, 1, 2 * K)), _pairs(16, 33, 66, 132, 264)),
    **_sweep("batch, dense decodes at 2k", lambda n: _unpaged((n, 1, 2 * K)), _pairs(16, 33, 66, 132)),
    **_sweep("batch, MLA, 4 queries at 4k", lambda n: _latent(_step((n, 4, 4 * K))), _pairs(16, 33, 49)),
    **_sweep("batch, paged prefills of 128", lambda n: _step((n, 128, 128)), _pairs(16, 33, 66, 132)),
}

SHARED = [
    _row("d128 causal 8k", _usual(128, True, 8 * K), (CUDNN,), held=True),
    _row("d128 full 4k", _usual(128, False, 4 * K), (CUDNN,), held=True),
    _row("d512 causal 8k", _usual(512, True, 8 * K), held=True),
    _row("a mixed step: a prefill of 512 and 63 decodes at 4k", MIXED, (CUDNN,), held=True),
]


def _softcap(head_dim: int) -> Row:
    plain = _usual(head_dim, True, 4 * K)
    return Row(f"softcap of 50, d{head_dim} causal 4k", {"with": replace(plain, softcap=50.0), "without": plain})


def _paged_prefill(page: int) -> Row:
    cases = {"with": replace(_PREFILLS, page=page), "without": replace(_PREFILLS, layout="dense")}
    return Row(f"pages of {page}, two prefills of 4096", cases)


def _spread(causal: bool, spread: int) -> Row:
    label = f"d128 {'causal' if causal else 'full'} 4k, logits of spread {spread}"
    return _row(label, replace(_usual(128, causal, 4 * K), spread=spread), (FA4, CUDNN))


COSTS = [_softcap(128), _softcap(256), _paged_prefill(16), _paged_prefill(64)]
SPREADS = [_spread(causal, spread) for causal in (True, False) for spread in (1, 8)]

SECTIONS = {
    "serving": STEPS + FURTHER_STEPS,
    "short": SHORT + FURTHER_SHORT,
    "sweeps": [row for rows in SWEEPS.values() for row in rows],
    "shared": SHARED,
    "features": COSTS + SPREADS,
}
ROWS = [row for rows in SECTIONS.values() for row in rows]
