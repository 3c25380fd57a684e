"""Reading a band from a mask function, and the mask object in a model's hands."""

import copy
import pickle

import pytest
import torch

masking_utils = pytest.importorskip("transformers.masking_utils")

from fmhagen.integrations.transformers.backend import attend  # noqa: E402
from fmhagen.integrations.transformers.masks import describe_mask  # noqa: E402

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
OTHERS = {
    "a prefix": lambda b, h, q, k: (k <= q) | (k < 4),
    "a gap": lambda b, h, q, k: (k <= q) | (k > q + 1000),
    "a gap between parts": masking_utils.or_masks(CAUSAL, lambda b, h, q, k: k > q + 1000),
    "all but the diagonal": lambda b, h, q, k: k != q,
    "by head": lambda b, h, q, k: k <= q + h,
    "by row": lambda b, h, q, k: k <= q if b == 0 else k >= q,
    "a branch": lambda b, h, q, k: k <= q and k > q - 3,
    "a table": lambda b, h, q, k: torch.ones(12, 12, dtype=torch.bool)[q, k],
    "a stride": lambda b, h, q, k: (q - k) % 2 == 0,
    "a fraction": lambda b, h, q, k: q - k < 2.5,
    "nothing": lambda *_: torch.tensor(False),
}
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


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_band_is_refused(name):
    with pytest.raises(ValueError, match=r"^fmhagen .* this one comes from"):
        mask_of(OTHERS[name])


@pytest.mark.parametrize("function", [lambda b, h, q, k: k < q, lambda b, h, q, k: k > q + 2])
def test_a_band_without_its_diagonal_is_refused_by_the_layer(function):
    mask = mask_of(function)
    with pytest.raises(ValueError, match="fmhagen lets every query see its own key"):
        attend(None, *torch.zeros(3, 1, 2, 12, 64), mask)


@pytest.mark.parametrize("name", USES)
def test_the_mask_is_never_taken_for_a_tensor(name):
    with pytest.raises(ValueError, match=r"uses its attention mask as a tensor .* fmhagen"):
        USES[name](mask_of())


def test_the_mask_can_be_probed_and_copied():
    mask = mask_of()
    assert not hasattr(mask, "to")
    assert mask == copy.deepcopy(mask) == pickle.loads(pickle.dumps(mask)) == type(mask)(*mask)
    assert mask != mask_of(BANDS["ahead"])
