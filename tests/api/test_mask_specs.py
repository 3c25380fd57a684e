"""The specs and the errors of calls with a condition, a mask tensor or chosen keys. Meta tensors need no kernel."""

import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

import fmhagen
from tests.api.test_choice import DECODE, DYNAMIC, LENGTHS, PLANNED, chosen


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


DENSE = {"q": empty(2, 70, 4, 128), "k": empty(2, 90, 2, 128), "v": empty(2, 90, 2, 128)}
PAGED = {"k": empty(9, 16, 2, 128), "v": empty(9, 16, 2, 128), "seqlens_k": integers(2), "page_table": integers(2, 5)}
RAGGED = {"q": empty(70, 4, 128), "cu_seqlens_q": integers(3), "seqlens_k": integers(2)}
SAME = {"where": "doc[q_pos] == doc[k_pos]"}


def spec(**changes):
    return yaml.safe_load(fmhagen.spec_for(**DENSE | changes, arch="sm_90a"))


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((8, 512, 512, 64), {"where": "k_pos < 9"}, DYNAMIC),
        ((8, 512, 512, 64), {"attn_mask": empty(512)}, DYNAMIC),
        ((8, 1, 4096), {"attn_mask": empty(4096)}, DYNAMIC | DECODE),
        ((8, 64, 4096), {"where": "k_pos < 9", "seqlens_k": LENGTHS}, PLANNED),
        ((8, 1, 4096), {"indices": integers(8, 1, 64), "decode": True}, DYNAMIC),
        ((8, 1, 4096, 128, "sm_100a"), {"indices": integers(8, 1, 64)}, DYNAMIC),
        ((8, 9, 24), {"indices": integers(8, 9, 64), "seqlens_k": LENGTHS, "page_table": integers(8, 3)}, DYNAMIC),
        ((7, 900, 4096), {"indices": integers(900, 64), "cu_seqlens_q": LENGTHS, "seqlens_k": LENGTHS[1:]}, {}),
    ],
)
def test_the_schedule(sizes, options, expected):
    assert chosen(*sizes, **options) == expected


def test_the_mask_section():
    assert spec(**SAME, labels={"doc": integers(2, 90)}, attn_mask=empty(90).float(), align="top_left")["mask"] == {
        **SAME,
        "labels": ["doc"],
        "tensor": "fp32",
        "align": "top_left",
    }
    assert spec(where="k_pos < 9", align="top_left")["mask"] == {"where": "k_pos < 9"}
    assert spec(indices=integers(2, 70, 8), causal=True)["mask"] == {"right": 0, "indices": True}
    assert spec(labels={}) == spec()


def test_only_a_bias_that_requires_grad_pays_for_its_gradient():
    bias, q = empty(70, 90).requires_grad_(), empty(2, 70, 4, 128).requires_grad_()
    assert spec(attn_mask=bias)["backward"] == {"bias": True}
    assert spec(attn_mask=bias.detach(), q=q)["backward"] is True
    with torch.no_grad():
        assert "backward" not in spec(attn_mask=bias)
    (gradient,) = torch.autograd.grad(fmhagen.attention(**DENSE, attn_mask=bias).sum(), bias)
    assert (gradient.shape, gradient.dtype, gradient.is_meta) == (bias.shape, bias.dtype, True)


def test_a_meta_call_records_its_spec(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHAGEN_RECORD", str(tmp_path))
    monkeypatch.setenv("FMHAGEN_ARCH", "sm_90a")
    fmhagen.attention(**DENSE, attn_mask=(bias := empty(70, 90).requires_grad_()))
    assert [yaml.safe_load(each.read_text()) for each in tmp_path.iterdir()] == [spec(attn_mask=bias)]


def test_flops_count_the_chosen_keys():
    with FlopCounterMode(display=False) as counter:
        fmhagen.attention(**DENSE, indices=integers(2, 70, 8))
    assert counter.get_total_flops() == 4 * 2 * 70 * 4 * 8 * 128


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_mask": empty(3, 70, 90)}, r"must broadcast to \(batch, heads_q, seq_q, seq_k\), which is \(2, 4, 70,"),
        ({"attn_mask": empty(1, 90).expand(69, 90)}, r"attn_mask has shape \(69, 90\)"),
        ({"attn_mask": empty(1, 1, 1, 1, 90)}, "must broadcast to"),
        ({"attn_mask": empty(90), **PAGED}, r"max_pages \* page_size\), which is \(2, 4, 70, 80\)"),
        ({"attn_mask": empty(90).half()}, "torch.float16, and must be torch.bool or torch.bfloat16 or torch.float32"),
        ({"attn_mask": torch.zeros(90)}, "attn_mask is on cpu"),
        ({"attn_mask": [True]}, "attn_mask must be a torch.Tensor"),
        ({"attn_mask": empty(90), **RAGGED}, "attn_mask needs a dense batch"),
        ({"where": True}, "where must be a string"),
        ({"labels": {"doc": integers(2, 90)}}, "labels need a `where`"),
        ({**SAME, "labels": integers(2, 90)}, "labels must be a dict"),
        ({**SAME, "labels": {"doc": integers(2, 70)}}, r"labels\['doc'\] has shape \(2, 70\)"),
        ({**SAME, "labels": {"doc": integers(2, 90).long()}}, r"needs torch.int32: convert it with \.int\(\)"),
        ({**SAME, "labels": {"doc": integers(2, 90)}, **PAGED}, r"labels\['doc'\] has 90 positions.* which is 80"),
        ({"where": "k_pos < 9", "q": empty(2, 2**21 + 1, 4, 128)}, r"seq_q is 2097153.* 2\^21 positions at most"),
        ({"where": "k_pos < 9", **PAGED, "page_table": integers(2, 2**17 + 1)}, r"page_size is 2097168"),
        ({"indices": integers(2, 70, 8).long()}, r"indices is torch.int64.* convert it"),
        ({"indices": integers(2, 4, 70, 8)}, r"must be \(batch, seq_q, chosen\)"),
        ({"indices": integers(2, 70, 8), "attn_mask": empty(90)}, "indices cannot be used with"),
    ],
)
def test_a_wrong_call_names_its_fault(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fmhagen.attention(**DENSE | changes)


def test_an_error_in_a_condition_points_at_its_column():
    with pytest.raises(fmhagen.SpecError, match="unknown name `kpos`") as caught:
        fmhagen.attention(**DENSE, where="q_pos > 3 and kpos < 9")
    lines = str(caught.value).splitlines()
    marked = next(index for index, line in enumerate(lines) if "^" in line)
    assert lines[marked - 1][lines[marked].index("^") :] == "kpos < 9"
