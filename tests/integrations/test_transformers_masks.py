"""Reading a band or a condition from a mask function, and the mask object in a model's hands."""

import copy
import pickle

import pytest
import torch

masking_utils = pytest.importorskip("transformers.masking_utils")

from fmhagen.integrations.transformers.backend import attend  # noqa: E402
from fmhagen.integrations.transformers.masks import describe_mask  # noqa: E402
from tools.sweep_transformers.stand_in import StandIn  # noqa: E402

CAUSAL = masking_utils.causal_mask_function
BANDS = {
    "two sides": lambda b, h, q, k: abs(q - k) < 4,
    "two halves": lambda b, h, q, k: ((q - k >= 0) & (q - k < 5)) | ((q - k < 0) & (-(q - k) < 3)),
    "an empty half": lambda b, h, q, k: ((q - k >= 0) & (q - k < 5)) | ((q - k < 0) & (k - q < 0)),
    "ahead": lambda b, h, q, k: k <= q + 2,
    "behind": lambda b, h, q, k: k > q - 3,
    "causal or near": masking_utils.or_masks(CAUSAL, lambda b, h, q, k: abs(k - q) <= 2),
    "causal or all": masking_utils.or_masks(CAUSAL, lambda *_: torch.tensor(True)),
    "causal and near": masking_utils.and_masks(CAUSAL, lambda b, h, q, k: abs(k - q) <= 2),
}
IDS = torch.tensor([[-1, 0, 0, 0, -1, 1, 1, -1, 2, 2, 2, -1], [0, 0, -1, -1, -1, -1, 1, 1, 1, 0, 0, -1]])
GRID = torch.rand(12, 12, generator=torch.Generator().manual_seed(0)) < 0.5
BLOCKS, SLIDING = masking_utils.blockwise_overlay(IDS), masking_utils.sliding_window_overlay(3)
CONDITIONS = {
    "blocks": masking_utils.or_masks(CAUSAL, BLOCKS),
    "blocks in a window": masking_utils.and_masks(masking_utils.or_masks(CAUSAL, BLOCKS), SLIDING),
    "blocks beside a window": masking_utils.or_masks(masking_utils.and_masks(CAUSAL, SLIDING), BLOCKS),
    "chunks": masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 3])),
    "documents": masking_utils.and_masks(CAUSAL, masking_utils.packed_sequence_mask_function(IDS)),
    "a prefix": lambda b, h, q, k: (k <= q) | (k < 4),
    "a prefix for each row": lambda b, h, q, k: torch.logical_or(q >= k, torch.tensor([2, 7])[b] > k),
    "a gap": lambda b, h, q, k: (k <= q) | (k > q + 3),
    "a gap between parts": masking_utils.or_masks(CAUSAL, lambda b, h, q, k: k > q + 3),
    "all but the diagonal": lambda b, h, q, k: ~(k == q),
    "before the diagonal": lambda b, h, q, k: k < q,
    "after the diagonal": lambda b, h, q, k: k > q + 2,
    "by head": lambda b, h, q, k: k <= q + h,
    "a stride": lambda b, h, q, k: (q - k) % 3 == 0,
    "near chunks": lambda b, h, q, k: (torch.div(q, 3, rounding_mode="trunc") - k // 3).abs() <= 1,
    "a sum of positions": lambda b, h, q, k: -(q + k) // 2 < -4,
    "tables": lambda b, h, q, k: ((IDS[b, q] > 0) == (IDS[b, k] > 0)) & (IDS[0, k] != 1),
    "keys alone": masking_utils.padding_mask_function(IDS >= 0),
}
TENSORS = {
    "a grid": lambda b, h, q, k: GRID[q, k],
    "a fraction": lambda b, h, q, k: q - k < 2.5,
    "a product": lambda b, h, q, k: q * k % 3 == 0,
    "a row of a table": lambda b, h, q, k: k <= q + IDS[b].sum(),
    "huge numbers": lambda b, h, q, k: q * 2**32 >= k * 2**32,
    "many labels": lambda b, h, q, k: (q // 2 == k // 3) | (q // 4 == k // 5),
    "a long text": masking_utils.or_masks(*[lambda b, h, q, k: (q - k) % 5 == 0] * 20),
    "nothing": lambda *_: torch.tensor(False),
}
# Queries, keys, the offset of each, and the 2D mask.
PLACES = {
    "whole": (12, 12, 0, 0, None),
    "padded": (12, 12, 0, 0, torch.arange(12) % torch.tensor([[5], [12]]) > 0),
    "a sliding cache": (3, 8, 9, 4, None),
    "a static cache": (5, 12, 2, 0, torch.ones(2, 7).bool()),
    "a static cache that counts on the device": (5, 12, torch.tensor(2), 0, torch.ones(2, 7).bool()),
}
AWRY = {"keys after the last query": (5, 12, 1, 0, None), "queries after the last key": (12, 7, 0, 0, None)}
USES = {
    "added": lambda mask: torch.zeros(1) + mask,
    "added to": lambda mask: mask + torch.zeros(1),
    "scaled": lambda mask: mask * 2,
    "subtracted": lambda mask: 1.0 - mask,
    "compared": lambda mask: mask == 0,
    "ordered": lambda mask: mask < 0,
    "inverted": lambda mask: ~mask,
    "an argument": lambda mask: torch.zeros(1).masked_fill(mask, 0),
    "joined": lambda mask: torch.cat([mask, mask]),
    "a method": lambda mask: mask.bool(),
    "its shape": lambda mask: mask.shape,
    "first queries": lambda mask: mask[:, :, :2, :],
    "last keys": lambda mask: mask[:, :, :, 2:],
}


def mask_of(function=CAUSAL):
    return describe_mask(batch_size=1, q_length=12, kv_length=12, mask_function=function)


@pytest.mark.parametrize("name", BANDS)
def test_a_band_is_what_its_function_gives(name):
    left, right = mask_of(BANDS[name]).band
    seen = (
        torch.ones(12, 12, dtype=torch.bool).tril(12 if right is None else right).triu(-12 if left is None else -left)
    )
    assert torch.equal(seen, BANDS[name](0, 0, torch.arange(12)[:, None], torch.arange(12)).expand(12, 12))


def checked_mask(function, place):
    """With equal logits and a one-hot V, a layer's result shows which keys each query saw."""
    arguments = dict(zip(("q_length", "kv_length", "q_offset", "kv_offset", "attention_mask"), place, strict=True))
    arguments |= {"batch_size": 2, "mask_function": function, "use_vmap": True, "allow_is_causal_skip": False}
    mask, expected = describe_mask(**arguments), masking_utils.sdpa_mask(**arguments)
    q, v = torch.zeros(2, 1, place[0], place[1]), torch.eye(place[1]).expand(2, 1, -1, -1)
    with StandIn().installed():
        for last in (slice(None), slice(-2, None)):
            out, _ = attend(None, q[:, :, last], v, v, mask[:, :, last])
            assert torch.equal(out.transpose(1, 2) > 0, expected[:, :, last])
    return mask


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_condition_is_what_its_function_gives(name):
    masks = [checked_mask(CONDITIONS[name], place) for place in PLACES.values()]
    assert all(mask.where is not None and mask.tensor is None for mask in masks)


@pytest.mark.parametrize("name", ["blocks", "chunks", "a prefix", "keys alone"])
def test_queries_that_do_not_end_with_the_keys(name):
    for place in AWRY.values():
        checked_mask(CONDITIONS[name], place)


@pytest.mark.parametrize("name", TENSORS)
def test_what_no_condition_says_is_evaluated(name):
    assert all(checked_mask(TENSORS[name], PLACES[each]).tensor is not None for each in ("padded", "a sliding cache"))


def test_a_number_on_one_side_needs_no_kernel_of_its_own():
    texts = {mask_of(lambda b, h, q, k, n=n: (k <= q) | (k < n)).where for n in (3, 7)}
    assert texts == {"(k_pos <= q_pos or own[k_pos])"}


def test_blocks_that_hold_no_query_leave_a_band():
    mask = checked_mask(CONDITIONS["blocks in a window"], (1, 12, 11, 0, None))
    assert (mask.band, mask.where) == ((2, 0), None)


@pytest.mark.parametrize("name", USES)
def test_the_mask_is_never_taken_for_a_tensor(name):
    with pytest.raises(ValueError, match=r"uses its attention mask as a tensor .* fmhagen"):
        USES[name](mask_of())


def test_the_mask_can_be_probed_and_copied():
    mask = mask_of()
    assert not hasattr(mask, "to")
    assert mask == copy.deepcopy(mask) == pickle.loads(pickle.dumps(mask)) == type(mask)(*mask)
    assert mask != mask_of(BANDS["ahead"])
