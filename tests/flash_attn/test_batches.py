"""`flash_attn_func`, `flash_attn_varlen_func` and their packed forms."""

import inspect
import itertools

import pytest
import torch

from fmhagen import flash_attn
from tests.api.test_attention import random
from tests.api.test_autograd import assert_near, assert_right
from tests.api.test_torch_compile import backend_for
from tests.flash_attn import plain

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # Inductor imports it

OPTIONS = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {OPTIONS}",
    "flash_attn_kvpacked_func": f"q kv {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv {OPTIONS}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {OPTIONS} block_table",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
}


@pytest.fixture(autouse=True)
def _gradients_on(request):
    if "device" in request.fixturenames:
        request.getfixturevalue("device")
    with torch.enable_grad():
        yield


def leaves(device, *shapes):
    return [random(*shape, device=device).requires_grad_() for shape in shapes]


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def dense(q, k, v, slopes=None, **options):
    each = zip(q, k, v, [None] * len(q) if slopes is None else slopes.expand(len(q), -1), strict=True)
    return torch.stack([plain.attention(q, k, v, slopes=own, **options)[0] for q, k, v, own in each])


def test_signatures_are_those_of_version_2():
    found = {name: " ".join(inspect.signature(getattr(flash_attn, name)).parameters) for name in flash_attn.__all__}
    assert found == SIGNATURES


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [
        (64, {}),
        (64, {"causal": True, "softmax_scale": 0.2}),
        (59, {"causal": True}),
        (64, {"window_size": torch.tensor([30, -1]), "softcap": 3.0}),
        (64, {"window_size": [0, 9], "causal": True, "deterministic": True}),
    ],
)
def test_dense_batch_and_its_gradients(device, head_dim, options):
    tensors = leaves(device, (2, 70, 4, head_dim), *[(2, 90, 2, head_dim)] * 2)
    meaning = {name: value for name, value in options.items() if name != "deterministic"}
    assert_near([flash_attn.flash_attn_func(*tensors, **options)], [dense(*tensors, **meaning)])
    if options.get("window_size", [1])[0]:  # with one key a row, two of the gradients are 0
        assert_right(lambda *t: flash_attn.flash_attn_func(*t, **options), lambda *t: dense(*t, **meaning), tensors)


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_alibi_slopes_by_head_or_by_sequence_get_no_gradient(device, shape):
    tensors, slopes = leaves(device, (3, 70, 4, 64), *[(3, 90, 2, 64)] * 2), torch.rand(shape, device=device) / 4
    slopes.requires_grad_()
    assert_right(
        lambda *t: flash_attn.flash_attn_func(*t, alibi_slopes=slopes), lambda *t: dense(*t, slopes=slopes), tensors
    )


def test_packed_forms(device):
    q, kv, qkv = leaves(device, (2, 70, 4, 64), (2, 90, 2, 2, 64), (2, 70, 3, 4, 64))
    assert_right(flash_attn.flash_attn_kvpacked_func, lambda q, kv: dense(q, *kv.unbind(2)), [q, kv])
    assert_right(flash_attn.flash_attn_qkvpacked_func, lambda qkv: dense(*qkv.unbind(2)), [qkv])
    rows, keys = offsets([70, 70], device), offsets([90, 90], device)
    out = flash_attn.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), kv.flatten(0, 1), rows, keys, 70, 90)
    assert_near([out], [dense(q, *kv.unbind(2)).flatten(0, 1)])
    out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), rows, 70)
    assert_near([out], [dense(*qkv.unbind(2)).flatten(0, 1)])


def test_ragged_batch_with_dropout_shows_the_weights_that_it_used(device):
    rows, keys, slopes = [70, 0, 9], [130, 5, 40], torch.rand(3, 4, device=device) / 4
    tensors = leaves(device, (79, 4, 64), *[(175, 2, 64)] * 2)

    def ours(*tensors):
        torch.manual_seed(0)
        lengths = offsets(rows, device), offsets(keys, device), 70, 130
        options = {"causal": True, "alibi_slopes": slopes, "return_attn_probs": True}
        return flash_attn.flash_attn_varlen_func(*tensors, *lengths, 0.25, **options)

    _, lse, weights = ours(*tensors)
    assert lse.shape == (4, 79) and weights.shape == (3, 4, 128, 256)
    assert torch.equal(weights[0, :, :70].abs().amax(2), weights.new_ones(4, 70))

    def expected(q, k, v):
        results = []
        for i, own in enumerate(zip(q.split(rows), k.split(keys), v.split(keys), strict=True)):
            factors = (weights[i, :, : rows[i], : keys[i]] >= 0) / 0.75
            results.append(plain.attention(*own, causal=True, slopes=slopes[i], factors=factors))
        return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], dim=1)

    assert_near(ours(*tensors)[:2], expected(*tensors))
    assert_right(lambda *t: ours(*t)[0], lambda *t: expected(*t)[0], tensors)


def test_ragged_batch_on_pages(device):
    q, (k, v) = random(12, 4, 64, device=device), random(2, 4, 256, 2, 64, device=device)
    table = torch.tensor([[3, 1], [0, 2]], dtype=torch.int32, device=device)
    lengths = offsets([9, 3], device), offsets([300, 20], device), 9, 300
    out = flash_attn.flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table)
    first = plain.attention(q[:9], *(each[[3, 1]].flatten(0, 1)[:300] for each in (k, v)), causal=True)[0]
    assert_near([out], [torch.cat([first, plain.attention(q[9:], k[0, :20], v[0, :20], causal=True)[0]])])
    tracked = flash_attn.flash_attn_varlen_func(q.requires_grad_(), k, v, *lengths, causal=True, block_table=table)
    assert torch.equal(tracked, out)
    with pytest.raises(RuntimeError, match="no gradient with block_table"):
        tracked.sum().backward()


def test_compiles_as_one_graph(device):
    tensors, slopes = leaves(device, (3, 70, 4, 59), *[(3, 90, 2, 59)] * 2), torch.rand(4, device=device) / 4
    compiled = torch.compile(flash_attn.flash_attn_func, backend=backend_for(device), fullgraph=True, dynamic=True)
    assert_right(lambda *t: compiled(*t, alibi_slopes=slopes), lambda *t: dense(*t, slopes=slopes), tensors)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_size": 5}, "window_size is 5, and must be two whole numbers"),
        ({"window_size": (1.5, 0)}, "window_size is"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes is torch.float32 of shape \(3,\), and must be .* or \(1, 2\)"),
        ({"alibi_slopes": torch.ones(2).half()}, "alibi_slopes is torch.float16"),
        ({"alibi_slopes": torch.ones(2, device="meta")}, "alibi_slopes is on meta"),
        ({"softmax_scale": float("inf")}, "softmax_scale is inf"),
        ({"dropout_p": 2}, "dropout_p is 2"),
        ({"k": None}, "k must be a torch.Tensor"),
        ({"q": random(1, 9, 2, 59)}, "k has shape .* and must end in 59, as q does"),
    ],
)
def test_an_error_names_the_argument(loads, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn.flash_attn_func(**dict(zip("qkv", random(3, 1, 9, 2, 64), strict=True)) | changes)


def test_a_packed_tensor_of_the_wrong_shape_is_named():
    with pytest.raises(
        ValueError, match=r"qkv has shape \(1, 9, 2, 4, 64\), and must be \(batch, seq, 3, heads, dim\)"
    ):
        flash_attn.flash_attn_qkvpacked_func(random(1, 9, 2, 4, 64))
