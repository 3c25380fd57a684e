"""What a call checks, copies and returns. The `wrong_tensors` and view cases of the verifier cover more."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmhagen
from fmhagen.codegen.model.arguments import SPEC_KEYS
from fmhagen.runtime.call import tensors
from fmhagen.runtime.call.splits import splits_for
from fmhagen.runtime.interface import Mask
from fmhagen.verify.inputs import Inputs
from fmhagen.verify.reference import attention
from tests.support.fakes import ALIBI, CAUSAL, NO_LSE, PAGED, PARTIAL, V_IS_K, VARLEN, TorchAttention, interface, taking


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, generator=torch.Generator().manual_seed(sum(shape)))


Q, (K, V) = random(2, 5, 4, 16), random(2, 2, 7, 2, 16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a torch.Tensor, not list"),
        ({"k": None}, TypeError, "also needs k"),
        ({"v": None}, TypeError, "also needs v"),
        ({"q": Q.to("meta")}, ValueError, "k is on cpu, and q is on meta"),
        ({"k": K.half()}, ValueError, "k is torch.float16, and this kernel needs torch.bfloat16"),
        ({"k": K[:1], "v": V[:1]}, ValueError, r"k has shape \(1, 7, 2, 16\), .* where batch is 2 in q"),
        ({"v": V[:, :6]}, ValueError, r"v has shape \(2, 6, 2, 16\), .* seq_k is 7 in k"),
        ({"q": Q[:, :, :3]}, ValueError, "q has 3 heads, which is no multiple of k's 2"),
        ({"k": K[:, :, :0], "v": V[:, :, :0]}, ValueError, "q has 4 heads, which is no multiple of k's 0"),
        ({"sinks": torch.zeros(4)}, TypeError, "takes no sinks: that needs a spec with `softmax: {sink: true}`"),
        ({"num_splits": 2}, ValueError, "num_splits needs a spec with `decode: true`"),
        ({"k": K.to_sparse()}, ValueError, "k is a sparse or nested tensor"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": -1e39}, ValueError, "must be finite in fp32"),
        ({"scale": "0.5"}, TypeError, "scale must be a number, not str"),
        ({"scale": torch.tensor([0.5])}, TypeError, "scale must be a number, or a CPU tensor with no dim"),
        ({"out": Q.float()}, ValueError, "out is torch.float32"),
        ({"out": Q[:, :4].clone()}, ValueError, r"out has shape \(2, 4, 4, 16\), .* seq_q is 5 in q"),
        ({"out": Q}, ValueError, "out overlaps the memory that q spans"),
        ({"out": Q.clone().as_strided(Q.shape, (64, 32, 8, 1))}, ValueError, "out overlaps itself"),
        ({"out": random(2, 5, 4, 17)[..., :16]}, ValueError, "out cannot be written in place"),
    ],
)
def test_bad_argument_is_named_before_any_launch(changes, error, message):
    assert_refused(TorchAttention(), {"q": Q, "k": K, "v": V}, changes, error, message)


def assert_refused(fake, good, changes, error, message):
    kernel = replace(fake.kernel(), spec_keys=SPEC_KEYS)
    kernel(**good)  # what the kernel remembers of a good call must not let a bad one through
    with pytest.raises(error, match=message):
        kernel(**good | changes)
    assert len(fake.launches) == 1


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


EVERYTHING = {"score": ALIBI, **taking("sinks", "parameter_slope", "cu_seqlens_q", *PAGED, decode=True)}
PAGES = random(3, 16, 2, 16)
PAGED_CALL = {
    "q": Q[0],
    "k": PAGES,
    "v": PAGES,
    "sinks": torch.zeros(4),
    "parameters": {"slope": torch.ones(4)},
    "cu_seqlens_q": integers(0, 2, 5),
    "seqlens_k": integers(20, 3),
    "page_table": integers([2, 0], [1, 1]),
    "num_splits": 1,
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sinks": None, "page_table": None}, TypeError, "also needs sinks and page_table"),
        ({"parameters": {"slop": torch.ones(4)}}, TypeError, r"takes no parameters\['slop'\]"),
        ({"parameters": {"slope": 0.5}}, TypeError, r"parameters\['slope'\] must be a torch.Tensor"),
        ({"parameters": torch.ones(4)}, TypeError, "parameters must be a dict"),
        ({"sinks": torch.zeros(2)}, ValueError, r"must be \(heads_q,\), where heads_q is 4 in q"),
        ({"q": Q}, ValueError, r"must be \(tokens_q, heads_q, 16\)"),
        (
            {"k": PAGES[:, :8], "v": PAGES[:, :8]},
            ValueError,
            "k has pages of 8, and this kernel needs a multiple of 16",
        ),
        ({"cu_seqlens_q": integers()}, ValueError, r"must be \(batch \+ 1,\)"),
        ({"cu_seqlens_k": integers(0, 1, 2)}, TypeError, "takes no cu_seqlens_k"),
        ({"seqlens_k": integers(20, 3).long()}, ValueError, "seqlens_k is torch.int64"),
        ({"seqlens_k": integers(20)}, ValueError, r"must be \(batch,\), where batch is 2 in cu_seqlens_q"),
        ({"page_table": integers([0, 1])}, ValueError, r"must be \(batch, max_pages\), where batch is 2"),
        ({"page_table": integers([0]).expand(2, 2**27)}, ValueError, r"2\^31 keys"),
        ({"num_splits": 0}, ValueError, "from 1 to 1024"),
        ({"num_splits": True}, ValueError, "num_splits is True"),
        ({"num_splits": [1]}, ValueError, r"num_splits is \[1\]"),
    ],
)
def test_bad_feature_argument_is_named_before_any_launch(changes, error, message):
    assert_refused(TorchAttention(**EVERYTHING), PAGED_CALL, changes, error, message)


def test_shapes_of_a_ragged_decode_call():
    fake = TorchAttention(**EVERYTHING)
    out, lse = fake.kernel()(**PAGED_CALL | {"num_splits": 3}, return_lse=True)
    assert (out.shape, lse.shape) == ((5, 4, 16), (4, 5))
    shapes = {name: tuple(tensor.shape) for name, tensor in fake.launches[0].items()}
    assert [shapes[name] for name in ("q", "lse", "order")] == [(1, 5, 4, 16), (1, 4, 5), (3, 2)]
    assert shapes["splits"] == (3, 5, 4, 24)


def test_one_split_takes_no_scratch_memory():
    fake = TorchAttention(**EVERYTHING)
    for count in (1, 2):
        fake.kernel()(**PAGED_CALL | {"num_splits": count})
    assert [(len(given["splits"]), given["splits"].is_meta) for given in fake.launches] == [(1, True), (2, False)]


def test_ragged_partials_merge():
    kernel = TorchAttention(**taking(*VARLEN, results=("row_max", "row_sum"))).kernel()
    part = kernel(Q[0], K[0], V[0], cu_seqlens_q=integers(0, 2, 5), cu_seqlens_k=integers(0, 4, 7))
    out, lse = fmhagen.merge([part, part])
    torch.testing.assert_close(out, part.out / part.row_sum.T.unsqueeze(2))
    torch.testing.assert_close(lse, part.row_max + (2 * part.row_sum).log())


@pytest.mark.parametrize(
    ("batch", "seq_k", "mask", "splits"),
    [
        (1, 32768, Mask(), 16),  # 128 tiles fill one wave
        (32, 8192, Mask(), 1),  # 256 tiles fill two
        (8, 8192, Mask(), 2),
        (1, 512, Mask(), 1),  # too few keys to pay for combining
        (1, 32768, Mask(left=1023, right=0), 4),  # the window holds eight tiles
    ],
)
def test_automatic_splits(batch, seq_k, mask, splits):
    sizes = {"batch": batch, "seq_q": 1, "seq_k": seq_k, "heads_q": 32, "heads_kv": 8}
    assert splits_for(interface(tile_q=64, tile_kv=128, mask=mask), sizes, 132) == splits


def test_automatic_splits_count_the_keys_of_all_pages():
    fake = TorchAttention(**EVERYTHING)
    fake.kernel()(**PAGED_CALL | {"num_splits": None, "page_table": torch.zeros(2, 64, dtype=torch.int32)})
    assert len(fake.launches[0]["splits"]) == 16  # two tiles of 32 keys each


def test_grad_mode_is_checked_on_every_call():
    kernel, q = TorchAttention().kernel(), Q.clone().requires_grad_()
    with torch.no_grad():
        kernel(q, K, V)
    with pytest.raises(ValueError, match="q requires grad"):
        kernel(q, K, V)


def test_out_may_touch_an_input_but_not_reach_into_it():
    kernel = TorchAttention().kernel()
    memory = torch.zeros(2 * Q.numel(), dtype=Q.dtype)
    q = memory[: Q.numel()].view(Q.shape).copy_(Q)
    assert torch.equal(kernel(q, K, V, out=memory[Q.numel() :].view(Q.shape)), kernel(Q, K, V))
    with pytest.raises(ValueError, match="overlaps the memory that q spans"):
        kernel(q, K, V, out=memory[Q.numel() - 8 : -8].view(Q.shape))


def test_results_by_kind_of_kernel():
    out, lse = TorchAttention().kernel()(Q, K, V, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (Q.shape, Q.dtype, (2, 4, 5), torch.float32)
    assert torch.equal(TorchAttention().kernel()(Q, K, V, scale=0.25), out)
    part = TorchAttention(tensors=PARTIAL).kernel()(Q, K, V)
    assert isinstance(part, fmhagen.Partial) and {tensor.dtype for tensor in part} == {torch.float32}


@pytest.mark.parametrize(("names", "cause"), [(NO_LSE, "`lse: false`"), (PARTIAL, "fmhagen.merge")])
def test_return_lse_needs_a_kernel_that_writes_it(names, cause):
    with pytest.raises(ValueError, match=cause):
        TorchAttention(tensors=names).kernel()(Q, K, V, return_lse=True)


def test_v_that_is_k_is_left_out_or_is_that_very_view():
    kernel = TorchAttention(tensors=V_IS_K, head_dim_v=8).kernel()
    assert torch.equal(kernel(Q, K), kernel(Q, K, K[..., :8]))
    for other in (K[..., 8:], K[..., :8].clone(), K[:1, ..., :8].expand(2, -1, -1, -1)):
        with pytest.raises(ValueError, match=r"v must be k\[..., :8\]"):
            kernel(Q, K, other)


def test_empty_inputs_are_answered_without_a_launch():
    fake = TorchAttention(tensors=PARTIAL)
    out, row_max, row_sum = fake.kernel()(Q, K[:, :0], V[:, :0], out=torch.ones(Q.shape))
    assert not out.any() and row_max.isneginf().all() and not row_sum.any()
    assert fake.kernel()(Q[:, :, :0], K[:, :, :0], V[:, :, :0]).out.shape == (2, 5, 0, 16)
    assert fake.launches == []


@given(
    shape=st.tuples(*[st.integers(1, 3)] * 3),
    strides=st.tuples(*[st.sampled_from([0, 1, 4, 8, 16, 24, 48, 72, 144])] * 3),
    offset=st.sampled_from([0, 4, 8]),
)
def test_any_view_reaches_the_kernel_intact_and_is_written_only_if_safe(shape, strides, offset):
    view = torch.arange(1000, dtype=torch.float16).as_strided((*shape, 8), (*strides, 1), offset)
    fake = TorchAttention(dtype="fp16", head_dim_qk=8, head_dim_v=8)
    fake.kernel()(view, view, view)
    passed = fake.launches[0]["q"]
    assert torch.equal(passed, view)
    assert passed.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in passed.stride()[:3])
    in_place = all(int(start) % 8 == 0 for start in view[..., 0].flatten())
    assert (passed.data_ptr() == view.data_ptr()) == in_place
    if not in_place or view.unique().numel() < view.numel():
        with pytest.raises(ValueError, match="out"):
            tensors.writable_layout("out", view, fake.interface.arguments["out"])


def test_merge_equals_attention_over_all_the_keys():
    kernel = TorchAttention(tensors=PARTIAL).kernel()
    parts = (kernel(Q, K[:, keys], V[:, keys], scale=30) for keys in (slice(0, 3), slice(3, 3), slice(3, 7)))
    out, lse = fmhagen.merge(parts)
    expected_out, expected_lse = attention(Inputs(Q, K, V), kernel.interface, 30)
    torch.testing.assert_close(out.double(), expected_out, rtol=0, atol=1e-2)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-3)


def test_merge_of_rows_that_saw_no_key():
    part = TorchAttention(tensors=PARTIAL, mask=CAUSAL).kernel()(Q, K[:, :1], V[:, :1])
    out, lse = fmhagen.merge([part, part])
    assert not out[:, :4].any() and lse[..., :4].isneginf().all()
    torch.testing.assert_close(lse[..., 4], part.row_max[..., 4] + math.log(2))


def test_merge_refuses_what_does_not_fit():
    kernel = TorchAttention(tensors=PARTIAL).kernel()
    part = kernel(Q, K, V)
    with pytest.raises(ValueError, match="at least one"):
        fmhagen.merge([])
    with pytest.raises(TypeError, match="list of Partials"):
        fmhagen.merge(part)
    with pytest.raises(ValueError, match=r"parts\[1\].out is \(2, 1, 4, 16\)"):
        fmhagen.merge([part, kernel(Q[:, :1], K, V)])


@pytest.mark.parametrize(("tokens", "heads", "splits"), [(1, 64, 16), (33, 64, 4), (33, 128, 2), (400, 64, 1)])
def test_chosen_keys_are_split_by_their_number_and_scratch_may_have_formulas(tokens, heads, splits):
    fake = TorchAttention(**taking(decode=True), tile_q=64, tile_kv=64)
    declared = fake.interface.arguments
    arguments = {name: declared[name] for name in "qkv"} | {
        "indices": ("input", "int32", ("batch", "seq_q", "chosen"), "rows"),
        **declared,
        "lists": ("scratch", "int32", ("steps",), "whole"),
    }
    changes = {"arguments": arguments, "sizes": {"steps": "splits + ceil_div(chosen, 64)"}}
    fake = TorchAttention(**fake.interface.model_dump() | changes)
    fake.run = lambda given, scale: None
    kernel, indices = fake.kernel(), torch.zeros(1, tokens, 2048, dtype=torch.int32)
    for seq_k in (9, 10):  # checked in full, and then resized
        q, k = (torch.zeros(1, *shape, 16, dtype=torch.bfloat16) for shape in ((tokens, heads), (seq_k, 1)))
        kernel(q, k, k.clone(), indices=indices)
        assert (len(fake.given["splits"]), len(fake.given["lists"])) == (splits, splits + 32)
