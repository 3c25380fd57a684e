"""A module's identity, and tensors of which the runtime knows only the declaration."""

import pytest
import torch

from fmhagen.runtime.module import digest_of
from tests.support.fakes import TorchAttention, interface

MODULE = '''# Generated
"""Attention."""

INTERFACE = {"arch": "sm_90a", "arguments": {}}


class Kernel(Base):
    """A kernel."""

    @jit
    def step(self, x: int = 0, *, y=None) -> float:
        """One step."""
        print(f"{x:{y}} \\N{DEGREE SIGN}", b"", lambda: -0.0)
        return x[1:] * 2  # twice
'''


def test_identity_is_the_same_in_every_release_and_every_python():
    assert digest_of(MODULE) == "d803efc59b7af913740fcade34dca1a2b4f6dedf33bd0adf7ea8dc8bc6dc6f6e"


@pytest.mark.parametrize(
    ("old", "new"),
    [("One step.", "Two\n        lines."), ('"""A kernel."""', ""), ("# twice", ""), ("x[1:] * 2", "(x[1:]\n* 2)")],
)
def test_words_and_layout_are_no_part_of_it(old, new):
    assert old in MODULE and digest_of(MODULE.replace(old, new)) == digest_of(MODULE)


@pytest.mark.parametrize(
    ("old", "new"), [("* 2", "* 2.0"), ("[1:]", "[:1]"), ("-0.0", "0.0"), ("int = 0", "int"), ("    @jit\n", "")]
)
def test_any_change_of_code_is(old, new):
    assert old in MODULE and digest_of(MODULE.replace(old, new)) != digest_of(MODULE)


def test_a_tensor_is_checked_and_passed_from_its_declaration_alone():
    q, k, v, out, lse = interface().arguments.values()
    labels, counts = ("input", "int32", ("batch", "seq_k"), "rows"), ("scratch", "int32", ("heads_q", 3), "whole")
    fake = TorchAttention(arguments={"q": q, "k": k, "v": v, "doc": labels, "out": out, "lse": lse, "counts": counts})
    kernel, operands = fake.kernel(), torch.zeros(3, 2, 9, 4, 16, dtype=torch.bfloat16)
    doc = torch.arange(18, dtype=torch.int32).view(9, 2).T

    kernel(*operands, doc=doc)
    assert torch.equal(fake.given["doc"], doc) and fake.given["doc"].is_contiguous()
    assert (fake.given["counts"].shape, fake.given["counts"].dtype) == ((4, 3), torch.int32)
    with pytest.raises(ValueError, match=r"doc has shape \(2, 8\), and must be \(batch, seq_k\).*seq_k is 9 in k"):
        kernel(*operands, doc=doc[:, 1:])
    with pytest.raises(TypeError, match="also needs doc"):
        kernel(*operands)
