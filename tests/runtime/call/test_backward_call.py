"""A backward module's call, with the launch replaced."""

import math

import pydantic
import pytest
import torch

from fmhagen.runtime.call import checks
from fmhagen.runtime.interface import Interface
from tests.support import fakes
from tests.support.fakes import TorchBackward


def problem(seq_q=5, seq_k=7, batch=2, **others):
    torch.manual_seed(0)
    q, out, d_out = torch.randn(3, batch, seq_q, 4, 16).bfloat16()
    k, v = torch.randn(2, batch, seq_k, 2, 16).bfloat16()
    return {"q": q, "k": k, "v": v, "out": out, "lse": torch.randn(batch, 4, seq_q), "d_out": d_out} | others


def test_gradients_come_by_their_inputs_keys():
    fake = TorchBackward(score=fakes.ALIBI, **fakes.taking("sinks", "parameter_slope"))
    given = problem(sinks=torch.randn(4), **{"parameters['slope']": torch.rand(4)})
    gradients = fake.kernel().call(given, None, False)
    assert list(gradients) == ["q", "k", "v", "sinks", "parameters['slope']"]
    assert all((t.shape, t.dtype) == (given[key].shape, given[key].dtype) and t.any() for key, t in gradients.items())
    assert fake.given["sums"].shape == (2, 4, 32)


@pytest.mark.parametrize(("always", "asked", "mode"), [(False, False, 0), (False, True, 1), (True, False, None)])
def test_scalars(always, asked, mode):
    fake = TorchBackward(deterministic=always)
    fake.kernel().limited_to(3).call(problem(), 0.5, asked)
    assert (fake.scalars["scale"], fake.scalars["sm_count"], fake.scalars.get("deterministic")) == (0.5, 3, mode)


def test_expanded_gradients_are_copied_and_a_missing_one_is_null():
    fake, given = TorchBackward(), problem()
    ones = {"d_out": torch.ones_like(given["out"]), "d_lse": torch.zeros_like(given["lse"])}
    expanded = {name: tensor.flatten()[0].expand_as(tensor) for name, tensor in ones.items()}
    expected = fake.kernel().call(given | ones, None, False)
    for others in (expanded, {"d_out": ones["d_out"]}):
        torch.testing.assert_close(fake.kernel().call(given | others, None, False), expected, rtol=0, atol=0)
    assert fake.given["d_lse"].is_meta and fake.given["q"].data_ptr() == given["q"].data_ptr()


def test_gradients_have_the_memory_order_of_their_inputs():
    given = problem()
    views = {
        "q": given["q"].transpose(1, 2).contiguous().transpose(1, 2),
        "k": given["k"].mT.contiguous().mT,
        "v": given["v"][:1].expand_as(given["v"]),
    }
    gradients = TorchBackward().kernel().call(given | views, None, False)
    assert gradients["q"].stride() == views["q"].stride()
    assert gradients["k"].is_contiguous() and gradients["v"].is_contiguous()


@pytest.mark.parametrize("extent", ["seq_q", "seq_k", "batch"])
def test_an_empty_call_launches_nothing(extent):
    fake, given = TorchBackward(**fakes.taking("sinks")), problem(**{extent: 0})
    given |= {"sinks": torch.tensor([0, 1, 2, -math.inf]), "d_lse": torch.ones_like(given["lse"])}
    gradients = fake.kernel().call(given, None, False)
    assert not fake.launches and not any(gradients[key].any() for key in "qkv")
    assert gradients["sinks"].tolist() == ([10, 10, 10, 0] if extent == "seq_k" else [0] * 4)


def test_a_warm_call_is_not_checked_again(monkeypatch):
    kernel = TorchBackward().kernel()
    first = kernel.call(problem(), None, False)
    monkeypatch.delattr(checks, "check_tensors")
    torch.testing.assert_close(kernel.call(problem(), None, True), first, rtol=0, atol=0)


def test_wrong_tensors_are_named():
    kernel, given = TorchBackward().kernel(), problem()
    with pytest.raises(ValueError, match=r"d_out has shape .* seq_q is 5 in q"):
        kernel.call(given | {"d_out": given["d_out"][:, 1:]}, None, False)
    with pytest.raises(TypeError, match="also needs lse"):
        kernel.call({key: tensor for key, tensor in given.items() if key != "lse"}, None, False)


def with_sizes(**sizes):
    return Interface(**fakes.backward_interface().model_dump() | {"sizes": sizes})


def test_sizes_follow_from_the_inputs_and_from_each_other():
    interface = with_sizes(rows="max(1, min(seq_q, 9, 2 * (sm_count - 1)))", q_tiles="ceil_div(rows, 4) + batch // 2")
    sizes = interface.with_scratch({"batch": 5, "seq_q": 70}, 4)
    assert (sizes["rows"], sizes["q_tiles"]) == (6, 4)


@pytest.mark.parametrize("text", ["later", "seq_q / 2", "1.5", "abs(1, 2)", "min(1)", "ceil_div(1, 2, 3)", "1 +"])
def test_a_size_that_is_not_plain_arithmetic_is_refused(text):
    with pytest.raises(pydantic.ValidationError, match="the size"):
        with_sizes(q_tiles=text, later="1")
