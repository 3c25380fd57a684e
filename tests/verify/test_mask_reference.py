"""The reference's masks, against torch's attention and against plain Python."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fmhagen.codegen.spec import conditions
from fmhagen.verify import autograd, reference, visibility
from fmhagen.verify.inputs import Inputs
from tests.verify.masked_kernels import interface_of


def operands(seq_q=9, seq_k=13):
    torch.manual_seed(0)
    return [torch.randn(2, seq, heads, 16).double() for seq, heads in [(seq_q, 4), (seq_k, 2), (seq_k, 2)]]


def sdpa(q, k, v, mask):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True).transpose(1, 2)


def test_the_reference_has_every_operation_of_the_grammar():
    signs = {"+", "-", "*", "//", "%", "neg", "and", "or", "not", *conditions.COMPARISONS, *conditions.FUNCTIONS}
    assert visibility._OPERATIONS.keys() == signs


@pytest.mark.parametrize("block", [2**25, 100])
@pytest.mark.parametrize("shape", list(itertools.product((1, 2), (1, 4), (1, 9))), ids=str)
def test_a_bias_and_its_gradient_agree_with_torch(shape, block, monkeypatch):
    monkeypatch.setattr(reference, "BLOCK_ELEMENTS", block)
    monkeypatch.setattr(autograd, "BLOCK_ELEMENTS", block)
    leaves, bias = operands(), torch.randn(*shape, 13).double()
    bias[..., 1:] = bias[..., 1:].masked_fill(bias[..., 1:] < -0.5, -math.inf)
    inputs, interface = Inputs(*leaves, {"attn_mask": bias}), interface_of("mask: {tensor: fp32}")
    with torch.enable_grad():
        leaves = [each.clone().requires_grad_() for each in (*leaves, bias.expand(2, 4, 9, 13))]
        out = sdpa(*leaves)
        wanted = torch.autograd.grad(out, leaves, d_out := torch.randn_like(out))
    torch.testing.assert_close(reference.attention(inputs, interface, 0.3)[0], out)
    found = autograd.gradients(inputs, autograd.Upstream(d_out), interface, 0.3, bias=True)
    torch.testing.assert_close(tuple(found.values()), wanted)


@pytest.mark.parametrize("hiding", [-math.inf, torch.finfo(torch.bfloat16).min])
def test_a_row_that_a_bias_hides_is_dead(hiding):
    bias = torch.zeros(1, 1, 9, 13)
    bias[0, 0, 3] = hiding
    out, lse = reference.attention(Inputs(*operands(), {"attn_mask": bias}), interface_of("mask: {tensor: fp32}"), 1)
    assert not out[:, 3].any() and lse[..., 3].isneginf().all() and lse[..., 4].isfinite().all()


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_a_condition_means_what_it_does_in_python(align):
    where = "(q_pos - 7) // 3 % 2 == head % 2 or a[q_pos] == a[k_pos] and not (k_pos - 5) % a[k_pos] == 1"
    labels, rows, keys = torch.randint(-2, 4, (2, 13), generator=torch.manual_seed(0)).int(), [9, 7], [13, 4]
    interface = interface_of(f"mask: {{where: '{where}', labels: [a], align: {align}}}\nbatch: varlen")
    seen = reference.Sight(Inputs(*operands(), {"label_a": labels}, rows, keys, first_head=1), interface).pairs()
    for batch, head, row, key in itertools.product(*map(range, seen.shape)):
        q_pos, a = row + (keys[batch] - rows[batch]) * (align == "bottom_right"), labels[batch].tolist()
        same = a[min(max(q_pos, 0), keys[batch] - 1)] == a[key]
        holds = (q_pos - 7) // 3 % 2 == (head + 1) % 2 or (same and (key - 5) % max(a[key], 1) != 1)
        assert seen[batch, head, row, key] == (holds and row < rows[batch] and key < keys[batch])


def test_a_condition_wraps():
    inputs = Inputs(*operands(1, 3), {"label_a": torch.tensor([[2**31 - 1, -(2**31), 5]] * 2).int()})
    for where, seen in [("a[k_pos] + 1 < 0", [True, True, False]), ("abs(a[k_pos]) < 0", [False, True, False])]:
        interface = interface_of(f"mask: {{where: '{where}', labels: [a]}}")
        assert reference.Sight(inputs, interface).pairs()[0, 0, 0].tolist() == seen


def test_chosen_keys_are_attention_over_the_gathered_keys():
    q, k, v = operands(1)
    indices = torch.tensor([[[2, -1, 5, 2, 13, 2**31 - 1, -(2**31)]], [[-1] * 7]]).int()
    inputs, interface = Inputs(q, k, v, {"indices": indices}), interface_of("mask: {indices: true}")
    out, lse = reference.attention(inputs, interface, 0.3)
    torch.testing.assert_close(out[:1], sdpa(q[:1], k[:1, [2, 5, 2]], v[:1, [2, 5, 2]], None))
    assert not out[1].any() and lse[1].isneginf().all()

    k[0, 5] = k[0, 2]  # a tie, which the counts must break however large the logits are
    out, _ = reference.attention(inputs, interface, 1e30)
    torch.testing.assert_close(out[0, 0, ::2], (2 * v[0, 2] + v[0, 5]) / 3)
