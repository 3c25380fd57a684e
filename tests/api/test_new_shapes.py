"""A call with a new shape skips the full checks, and launches or fails just as if it had been through them."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fmhagen
from fmhagen.api import functional, kernels
from fmhagen.integrations import sdpa
from fmhagen.runtime import loader
from fmhagen.runtime.call import checks, memo
from fmhagen.runtime.call.kernel import Kernel
from fmhagen.runtime.call.layout import PACKED
from fmhagen.runtime.interface import Interface

pytest_plugins = ["tests.support.doubles"]

PARTIAL_ROWS = "max(min(tokens_q * heads_q * sm_count, 2 * sm_count * 192), min(tokens_q, 8 * batch) * num_splits)"


def with_other_scratch(interface):
    """Scratch of constant extents, and for a ragged batch some that formulas size."""
    fields = interface.model_dump()
    arguments = {name: each for name, each in interface.arguments.items() if each.role != "scratch"}
    arguments |= {"counter": ("scratch", "int32", (1,), "whole"), "flags": ("scratch", "int32", (4,), "whole")}
    fields |= {"planned": True, "sizes": {}}
    if interface.varlen:
        arguments["table"] = ("scratch", "int32", (12, "batch + 1"), "whole")
        arguments["partials"] = ("scratch", "fp32", (1, "partial_rows", 136), "whole")
        fields["sizes"] = {"partial_rows": PARTIAL_ROWS}
    return Interface(**fields | {"arguments": arguments})


@pytest.fixture(params=["own scratch", "other scratch"])
def launches(request, loads):
    """The kernel and the arguments of each launch. Nothing is computed."""
    launched = []

    def load_target(target, bundle=None, spec=""):
        name, interface = target.module.name, target.module.interface
        interface = interface if request.param == "own scratch" else with_other_scratch(interface)
        return Kernel(name, interface, lambda *each: launched.append((name, *each)), {torch.device("cpu"): 132})

    with mock.patch.object(loader, "load_target", load_target):
        yield launched


@pytest.fixture
def full_checks(monkeypatch):
    monkeypatch.setattr(checks, "check_tensors", spy := mock.Mock(wraps=checks.check_tensors))
    return spy


def view(rng, *shape, dtype=torch.bfloat16):
    """One that a kernel can use in place: whole, cut from a larger tensor, or with its outer dimensions reordered."""
    order = [*rng.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
    if rng.random() < 0.5:
        return torch.empty(shape, dtype=dtype)
    larger = torch.empty([shape[dim] + rng.choice([0, 8]) for dim in order], dtype=dtype)
    return larger.permute([order.index(dim) for dim in range(len(shape))])[tuple(map(slice, shape))]


def good_call(rng, form):
    batch, heads_kv, seq_k = rng.randint(1, 4), rng.randint(1, 2), rng.choice([rng.randint(1, 40), 2000])
    heads_q, seq_q = heads_kv * rng.randint(1, 3), rng.randint(1, 9)
    rows = (batch * seq_q,) if "ragged" in form else (batch, seq_q)
    keys = (seq_k,) if "packed" in form else (rng.randint(1, 9), rng.choice([16, 64])) if "paged" in form else None
    call = {"q": view(rng, *rows, heads_q, 64)} | {n: view(rng, *keys or (batch, seq_k), heads_kv, 64) for n in "kv"}
    lengths = {
        "ragged": {"cu_seqlens_q": (batch + 1,)},
        "packed": {"cu_seqlens_k": (batch + 1,)},
        "padded": {"seqlens_k": (batch,)},
        "paged": {"seqlens_k": (batch,), "page_table": (batch, rng.randint(1, 40))},
    }
    for word in form.split():
        call |= {name: view(rng, *shape, dtype=torch.int32) for name, shape in lengths.get(word, {}).items()}
    if "sinks" in form:
        call |= {"sinks": view(rng, heads_q, dtype=torch.float32), "return_lse": True, "num_splits": 2}
    positions = call["page_table"].shape[1] * keys[1] if "paged" in form else seq_k
    if "masked" in form:
        whole = (batch, heads_q, seq_q, positions)
        mask = view(rng, *(rng.choice([1, size]) for size in whole[:3]), positions, dtype=torch.bool)
        call |= {"attn_mask": rng.choice([mask, mask.expand(whole)]), "where": "doc[k_pos]"}
        call["labels"] = {"doc": view(rng, batch, positions + (rng.random() < 0.05), dtype=torch.int32)}
    if "chosen" in form:
        call["indices"] = view(rng, *rows, rng.choice([5, 2000]), dtype=torch.int32)
    if "fp8" in form:
        for name in "qkv" if "throughout" in form else "kv":
            call[name] = view(rng, *call[name].shape[:-1], 128).view(torch.float8_e4m3fn)[..., :64]
            heads, one = call[name].shape[-2], torch.empty(())
            if name != "v" or rng.random() < 0.7:
                call[f"{name}_scale"] = rng.choice([one[None], one.expand(heads), *[torch.empty(heads)] * 3])
    if "shared" in form and rng.random() < 0.7:
        call["v"] = call["k"][...]
    if "out" in form:
        call["out"] = view(rng, *call["q"].shape)
    if "training" in form:
        call["q"].requires_grad_()
    return call


def resized(tensor, rng, change):
    shape = list(tensor.shape)
    dim = rng.randrange(len(shape))
    shape[dim] = change(shape[dim])
    return tensor.new_empty(shape)


def with_storage_of(fraction, tensor):
    tensor = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    tensor.untyped_storage().resize_(int(fraction * tensor.nbytes))
    return tensor


# Each makes a tensor wrong, or else unusual.
SPOILERS = [
    lambda t, rng, call: resized(t, rng, lambda size: size + 1),
    lambda t, rng, call: resized(t, rng, lambda size: size - 1),
    lambda t, rng, call: resized(t, rng, lambda size: 0),
    lambda t, rng, call: t[None],
    lambda t, rng, call: t[0],
    lambda t, rng, call: t.double(),
    lambda t, rng, call: t.to("meta"),
    lambda t, rng, call: torch.zeros(t.shape).to_sparse(),
    lambda t, rng, call: t.new_empty(t.numel() + 1)[1:].view(t.shape),
    lambda t, rng, call: t.new_empty(*t.shape, 2)[..., 0],
    lambda t, rng, call: t.new_empty(*t.shape[:-1], t.shape[-1] + 4)[..., :-4],
    lambda t, rng, call: t[:1].expand(t.shape),
    lambda t, rng, call: t[..., :1].expand(*t.shape[:-1], 2**27) if t is call.get("page_table") else t,
    lambda t, rng, call: t.detach().requires_grad_(t.is_floating_point()),
    lambda t, rng, call: with_storage_of(0, t),
    lambda t, rng, call: with_storage_of(0.5, t),
    lambda t, rng, call: call[rng.choice("qk")],
    lambda t, rng, call: t.as_strided(t.shape, (0, *t.stride()[1:])),
    lambda t, rng, call: "a tensor",
]


def any_call(rng, form):
    call = good_call(rng, form)
    if rng.random() < 0.5:
        key = rng.choice([key for key, value in call.items() if isinstance(value, torch.Tensor)])
        call[key] = rng.choice(SPOILERS)(call[key], rng, call)
    return call


def outcome(function, call, launches):
    """The error, or else what was launched and returned. A tensor is known by its key if it was passed."""
    keys = {id(value): key for key, value in call.items()}

    def described(value):
        if not isinstance(value, torch.Tensor):
            return value
        return keys.get(id(value)), value.shape, value.stride(), value.dtype, value.grad_fn is None

    launches.clear()
    try:
        result = function(**call)
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return [list(map(described, each)) for each in (*launches, result if isinstance(result, tuple) else [result])]


def assert_agree(function, afresh, calls, launches, full_checks):
    skipped = failed = 0
    for call in calls:
        full_checks.reset_mock()
        found = outcome(function, call, launches)
        skipped += isinstance(found, list) and not full_checks.called
        failed += isinstance(found, tuple)
        assert found == outcome(afresh, call, launches)
    assert skipped > 80 and failed > 30


@pytest.fixture
def _never_warm(monkeypatch):
    """So that each call is either resized or checked in full."""
    keep = memo._keep
    monkeypatch.setattr(memo, "_keep", lambda table, key, entry: len(entry) == 2 and keep(table, key, entry))


def forgetting(function):
    def afresh(**call):
        with mock.patch.object(functional, "CALLS", memo.Memo()), mock.patch.object(sdpa, "CALLS", memo.Memo()):
            return function(**call)

    return afresh


@pytest.mark.usefixtures("_never_warm")
@pytest.mark.parametrize(
    "form",
    ["dense out", "dense shared", "padded sinks", "ragged packed training", "ragged paged out", "paged"],
)
def test_attention_agrees_with_its_full_checks(form, launches, full_checks):
    rng = random.Random(form)
    calls = (any_call(rng, form) for _ in range(300))
    assert_agree(fmhagen.attention, forgetting(fmhagen.attention), calls, launches, full_checks)


@pytest.mark.usefixtures("_never_warm")
@pytest.mark.parametrize("launches", ["own scratch"], indirect=True)
@pytest.mark.parametrize(
    "form", ["dense masked", "paged masked", "ragged paged chosen", "ragged paged fp8 out", "dense fp8 throughout"]
)
def test_masks_and_scales_agree_with_their_full_checks(form, launches, full_checks):
    rng = random.Random(form)
    calls = (any_call(rng, form) for _ in range(300))
    assert_agree(fmhagen.attention, forgetting(fmhagen.attention), calls, launches, full_checks)


def test_an_expanded_mask_is_read_in_place_and_once(launches):
    q, k, v = torch.empty(3, 2, 9, 2, 64, dtype=torch.bfloat16)
    mask = torch.ones(9, dtype=torch.bool).expand(2, 2, 9, 9)
    fmhagen.attention(q, k, v, attn_mask=mask)
    _, layouts, *tensors = launches[0]
    assert tensors[3] is mask and list(PACKED.iter_unpack(layouts))[3] == (4, 1, 1, 1, 9, 0, 0, 0, 1)


@pytest.mark.usefixtures("_never_warm")
def test_sdpa_agrees_with_its_full_checks(launches, full_checks):
    def function(q, k, v):
        return fmhagen.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def any_sdpa_call():
        call = {name: tensor.transpose(1, 2) for name, tensor in good_call(rng, "dense").items()}
        key = rng.choice("qkv")
        return call | {key: rng.choice(SPOILERS)(call[key], rng, call)} if rng.random() < 0.5 else call

    rng = random.Random(0)
    assert_agree(function, forgetting(function), (any_sdpa_call() for _ in range(300)), launches, full_checks)


@pytest.mark.usefixtures("_never_warm")
def test_a_loaded_kernel_agrees_with_its_full_checks(launches, full_checks, tmp_path):
    lines = "head_dim: 64\nbatch: varlen\ncache: paged\ntiler: {page: 64}\noperands: {v: k}"
    (tmp_path / "paged.yaml").write_text(f"arch: sm_90a\ndtype: bf16\n{lines}\n")
    kernel, rng = fmhagen.load(tmp_path / "paged.yaml"), random.Random(0)
    calls = (any_call(rng, "ragged paged shared out") for _ in range(900))
    assert_agree(kernel, lambda **call: replace(kernel)(**call), calls, launches, full_checks)


def test_a_growing_cache_is_checked_once_and_a_length_gets_a_guard_when_it_comes_again(loads, full_checks, monkeypatch):
    q, k, v = torch.randn(3, 2, 40, 2, 64, dtype=torch.bfloat16)
    fmhagen.attention(q[:, :1], k[:, :9], v[:, :9])
    full_checks.reset_mock()
    monkeypatch.setattr(memo, "_guard_of", guards := mock.Mock(wraps=memo._guard_of))
    counts, results = [], []
    for length in (10, 11, 11, 11, 12):
        results.append(fmhagen.attention(q[:, :1], k[:, :length], v[:, :length]))
        counts.append(guards.call_count)
    assert counts == [0, 0, 1, 1, 1] and not full_checks.called
    kernels.CALLS.clear()
    expected = fmhagen.attention(q[:, :1], k[:, :11], v[:, :11])
    assert [torch.equal(result, expected) for result in results] == [False, True, True, True, False]


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")
def test_tensors_with_no_strides_are_refused_after_a_call_of_their_rank(loads):
    q, k, v = torch.zeros(3, 2, 9, 2, 64, dtype=torch.bfloat16)
    fmhagen.attention(q, k, v)
    for other in (torch.nested.nested_tensor(list(q)), torch.ones_like(q[:1]).to_sparse_csr()):
        with pytest.raises(ValueError, match="q is a sparse or nested tensor"):
            fmhagen.attention(other, k, v)


def test_a_new_shape_gives_the_bits_of_a_checked_call(device):
    q, k, v = torch.randn(3, 40, 64, 4, 128, dtype=torch.bfloat16, device=device)
    table = torch.randperm(40, device=device).int().view(4, 10)
    for batch, seq_q, seq_k in [(2, 1, 9), (3, 2, 64), (1, 1, 33), (2, 50, 60), (4, 33, 64)]:
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * seq_q
        lengths = torch.full_like(starts[1:], 9 * seq_k)
        dense = {"q": q[:batch, :seq_q], "k": k[:batch, :seq_k], "v": v[:batch, :seq_k]}
        ragged = {"q": q.flatten(0, 1)[: batch * seq_q], "k": k, "v": v, "cu_seqlens_q": starts}
        for call in (dense, ragged | {"seqlens_k": lengths, "page_table": table[:batch]}):
            assert torch.equal(fmhagen.attention(**call), forgetting(fmhagen.attention)(**call))
