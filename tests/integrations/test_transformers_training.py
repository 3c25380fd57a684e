"""Gradients through the Transformers backend, against eager attention's on the same sequences padded on the right."""

import copy
import functools
import itertools

import pytest
import torch

transformers = pytest.importorskip("transformers")

from benchmarks.training.loss import left_padded, packed, right_padded  # noqa: E402
from fmhagen.integrations.transformers import backend, packing  # noqa: E402
from fmhagen.integrations.transformers.visible import Visible  # noqa: E402
from fmhagen.runtime.call import dropout  # noqa: E402
from tests.integrations import test_transformers_models as unusual  # noqa: E402
from tests.integrations.test_transformers import MODELS, models  # noqa: E402
from tools.sweep_transformers.compare import TOLERANCE  # noqa: E402
from tools.sweep_transformers.stand_in import StandIn  # noqa: E402

pytest_plugins = ["tests.support.doubles"]
pytestmark = unusual.pytestmark

CPU = torch.device("cpu")
SEQUENCES = torch.randint(1, 128, (124,), generator=torch.Generator().manual_seed(0)).split([70, 1, 40, 13])


def flattened(sequences, **options):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, **options)
    return collate([{"input_ids": each.tolist()} for each in sequences])


def two_rows(sequences):
    """The second row starts with the end of a sequence, as when a stream of them is cut into rows."""
    first, second = packed([sequences[0][:54]]), packed(sequences[1:])
    first["position_ids"] += 5
    return {name: torch.cat([first[name], second[name]]) for name in first}


LAYOUTS = {
    "right-padded": right_padded,
    "left-padded": left_padded,
    "packed": packed,
    "packed, with a cache": lambda sequences: packed(sequences) | {"use_cache": True},
    "left-padded, with a cache": lambda sequences: left_padded(sequences) | {"use_cache": True},
    "cu_seq_lens": flattened,
    "cu_seq_lens alone": functools.partial(flattened, return_position_ids=False),  # rotations count only distances
}


def gradients(model, batch, forward=None):
    model.zero_grad()
    batch = {name: each.to(model.device) if torch.is_tensor(each) else each for name, each in batch.items()}
    with torch.enable_grad():
        (model if forward is None else forward)(**{"use_cache": False} | batch).loss.backward()
    return {name: each.grad.float() for name, each in model.named_parameters()}


def in_training(model, implementation):
    model = copy.deepcopy(model).train()
    model.set_attn_implementation(implementation)
    return model


@functools.cache
def exact_gradients(kind):
    return gradients(in_training(models(kind, CPU)[2], "eager"), right_padded(SEQUENCES))


def assert_same(found, wanted):
    assert [name for name in wanted if not (found[name] - wanted[name]).norm() <= TOLERANCE * wanted[name].norm()] == []
    assert all(wanted[name].any() for name in wanted if "self_attn" in name)


@pytest.fixture
def reference(loads):
    """In fp32 any wrong mask shows."""
    with StandIn().installed() as stand_in:
        yield
    assert stand_in.calls


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_equal_eagers(kind, layout, reference):
    ours = in_training(models(kind, CPU)[2], "fmhagen")
    assert_same(gradients(ours, LAYOUTS[layout](SEQUENCES)), exact_gradients(kind))


@pytest.mark.parametrize("use_cache", [False, True])
def test_rows_that_are_whole_or_packed(use_cache, reference):
    ours, eager = (in_training(models("llama", CPU)[2], name) for name in ("fmhagen", "eager"))
    for batch in (two_rows(SEQUENCES), packed(SEQUENCES[:1])):
        assert_same(gradients(ours, batch | {"use_cache": use_cache}), gradients(eager, batch))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # 5.17 has no other name for it
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", ["left-padded", "packed", "cu_seq_lens"])
def test_checkpointing_gives_the_same_bits(layout, reentrant, loads):
    ours, batch = in_training(models("gpt_oss", CPU)[0], "fmhagen"), LAYOUTS[layout](SEQUENCES)
    plain = gradients(ours, batch)
    ours.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert all(map(torch.equal, gradients(ours, batch).values(), plain.values()))


def assert_as_close_as_eager(ours, eager, kind, exact=None):
    """The errors come mostly from the layers around attention. The sinks are so few that theirs varies by chance."""
    exact = exact or exact_gradients(kind)

    def error(found, part):
        found, wanted = (torch.cat([each[n].flatten().cpu() for n in exact if part in n]) for each in (found, exact))
        return float((found - wanted).norm() / wanted.norm())

    for part in ("", "self_attn"):
        print(f"{kind} {part}: relative error {error(ours, part):.2e}, and eager bf16 {error(eager, part):.2e}")
        assert error(eager, part) < 0.1, "the model is too sensitive to tell anything"
        assert error(ours, part) <= 1.25 * error(eager, part)
    assert kind != "gpt_oss" or error(ours, "sinks") <= 3 * error(eager, "self_attn")


@pytest.mark.parametrize("layout", ["left-padded, with a cache", "packed"])
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_in_bf16_are_as_close_to_float32_as_eagers(kind, layout, device):
    ours, eager = (in_training(models(kind, device)[0], name) for name in ("fmhagen", "eager"))
    found = gradients(ours, LAYOUTS[layout](SEQUENCES))
    assert_as_close_as_eager(found, gradients(eager, right_padded(SEQUENCES)), kind)


@pytest.mark.parametrize("kind", MODELS)
def test_fp32_weights_under_autocast(kind, device, monkeypatch):
    """The backend follows CUDA's autocast, so on the CPU both are switched on."""
    ours, eager = (in_training(models(kind, device)[2], name) for name in ("fmhagen", "eager"))
    if device == CPU:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def run(model):
        forward = torch.autocast("cuda", torch.bfloat16)(torch.autocast("cpu", torch.bfloat16)(model))
        return gradients(model, right_padded(SEQUENCES), forward)

    assert_as_close_as_eager(run(ours), run(eager), kind)


def test_only_the_sinks_need_a_gradient(reference):
    ours = in_training(models("gpt_oss", CPU)[2], "fmhagen").requires_grad_(False)
    sinks = {name: each.requires_grad_() for name, each in ours.named_parameters() if name.endswith("sinks")}
    ours(**left_padded(SEQUENCES)).loss.backward()
    assert_same({name: each.grad for name, each in sinks.items()}, {n: exact_gradients("gpt_oss")[n] for n in sinks})


@pytest.mark.parametrize("layout", ["left-padded", "cu_seq_lens"])
def test_one_graph_has_the_same_gradients(layout, loads):
    ours, batch = in_training(models("llama", CPU)[0], "fmhagen"), LAYOUTS[layout](SEQUENCES) | {"use_cache": True}
    torch.compiler.reset()
    found = gradients(ours, batch, torch.compile(ours, fullgraph=True, backend="eager"))
    assert all(map(torch.equal, found.values(), gradients(ours, batch).values()))


def test_a_traced_layer_that_cannot_read_packing_says_so():
    layer, causal, k = torch.nn.Module(), Visible((None, 0)), torch.zeros(1, 8, 1, 8)
    starts = torch.compile(packing.starts_in_layer, fullgraph=True, backend="eager")
    assert starts(layer, causal, k, {"position_ids": torch.arange(8)[None]}) is None
    with pytest.raises(RuntimeError, match=r"position_ids restart.*pass cu_seq_lens_q"):
        starts(layer, causal, k, {"position_ids": torch.arange(8)[None] % 4})


@pytest.mark.parametrize("kept", [1, 5, 20])
@pytest.mark.parametrize("layout", [two_rows, flattened])
def test_the_last_logits_of_packed_rows(layout, kept, reference):
    ours, eager = (unusual.model_of("Gemma4ForCausalLM", unusual.SHARED_KV, name) for name in ("fmhagen", "eager"))
    batch = layout(SEQUENCES) | {"use_cache": False, "labels": None}
    wanted = eager(**batch).logits[:, -kept:]
    assert (ours(**batch, logits_to_keep=kept).logits - wanted).norm() < TOLERANCE * wanted.norm()


def test_a_packed_mask_with_no_images_in_it(loads):
    masks, config = transformers.masking_utils, models("gpt_oss", CPU)[0].config
    positions = torch.tensor([[0, 1, 2, 0, 0, 1]])
    make = functools.partial(
        masks.create_sliding_window_causal_mask, config, torch.zeros(1, 6, 0), None, None, positions
    )
    mask = make(block_sequence_ids=-torch.ones_like(positions))
    assert (mask.band, mask.starts.tolist()) == ((31, 0), [0, 3, 4, 6])


def test_an_overlay_of_sequences_is_ragged_only_if_they_are_packed(loads):
    masks, config = transformers.masking_utils, models("llama", CPU)[0].config

    def make(ids, attention_mask=None):
        overlay = masks.packed_sequence_mask_function(torch.tensor([ids]))
        return masks.create_causal_mask(config, torch.zeros(1, 4, 0), attention_mask, None, and_mask_function=overlay)

    assert make([0, 1, 1, 2]).starts.tolist() == [0, 1, 3, 4]
    for mask in (make([0, 1, 1, 0]), make([0, 1, 1, 2], torch.tensor([[1, 1, 1, 0]]))):
        assert (mask.starts, mask.where) == (None, "sequence[q_pos] == sequence[k_pos]")


def test_out_of_training_a_mask_that_overlooks_packing_is_followed(reference):
    ours, eager = (in_training(models("llama", CPU)[2], name).eval() for name in ("fmhagen", "eager"))
    batch = packed(SEQUENCES) | {"use_cache": True}
    assert_same(gradients(ours, batch), gradients(eager, batch))


def test_positions_are_read_once_a_step_and_again_after_a_write(reference, monkeypatch):
    readings, read = [], packing._restarting
    monkeypatch.setattr(packing, "_restarting", lambda *given: readings.append(read(*given)) or readings[-1])
    ours, batch = in_training(models("llama", CPU)[2], "fmhagen"), packed(SEQUENCES)
    ours(**batch)
    batch["position_ids"].copy_(torch.arange(124) % 100)
    ours(**batch)
    assert [each.tolist() for each in readings] == [[0, 70, 71, 111, 124], [0, 100, 124]]


def lengths(queries, keys=None):
    return {"cu_seq_lens_q": torch.tensor(queries), "cu_seq_lens_k": torch.tensor(keys or queries)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seq_lens_k": None}, "together"),
        (lengths([0, 124], [0, 4, 124]), "of one length"),
        (lengths([0, 5, 124], [0, 4, 124]), "to be equal"),
        (lengths([0, 70, 120]), "to the number of keys, which is 124"),
        (lengths([3, 70, 124]), "rise from 0"),
        (lengths([0, 70, 60, 124]), "rise from 0"),
        ({"attention_mask": (torch.arange(124) > 0)[None]}, "with no attention_mask"),
        (two_rows(SEQUENCES), "a batch of one row"),
    ],
)
def test_lengths_that_do_not_describe_the_row_are_an_error(changes, message, loads):
    with pytest.raises(ValueError, match=message):
        models("llama", CPU)[0](**flattened(SEQUENCES) | changes)
    assert not loads


def with_dropout(model, implementation):
    model = in_training(model, implementation)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.3
    return model


@pytest.mark.parametrize(("layout", "pitch"), [("packed", 1), ("right-padded", 3)])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_gradients_with_dropout_are_eagers_under_the_same_draws(kind, layout, pitch, device, monkeypatch):
    """A padded row is three sequences to the kernel."""
    ours, *others = models(kind, device)
    draws, draw = [], dropout.draw
    monkeypatch.setattr(dropout, "draw", lambda *given: draws.append(draw(*given)) or draws[-1])
    found = gradients(with_dropout(ours, "fmhagen"), LAYOUTS[layout](SEQUENCES))
    assert len(draws) == 2
    states = itertools.cycle(draws)

    def drop_alike(weights, p, training):
        state = next(states)
        assert training and dropout.level_of(p) == state[0] >> 32
        row, *rest = torch.meshgrid([torch.arange(n, device=device) for n in weights.shape], indexing="ij")
        return weights * dropout.factors(state, row * pitch, *rest).to(weights.dtype)

    monkeypatch.setattr(torch.nn.functional, "dropout", drop_alike)
    eager, exact = (gradients(with_dropout(each, "eager"), right_padded(SEQUENCES)) for each in others)
    assert_as_close_as_eager(found, eager, kind, exact)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_a_seed_and_under_checkpointing(reentrant, loads):
    def seeded(seed):
        torch.manual_seed(seed)
        return torch.cat([each.flatten() for each in gradients(ours, left_padded(SEQUENCES)).values()])

    ours = with_dropout(models("llama", CPU)[0], "fmhagen")
    plain = seeded(0)
    ours.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert torch.equal(seeded(0), plain) and not torch.equal(seeded(1), plain)


def test_only_a_layer_in_training_drops_and_then_chosen_keys_are_a_mask(loads):
    q, (k, v) = torch.randn(1, 2, 1, 64).bfloat16(), torch.randn(2, 1, 2, 32, 64).bfloat16()
    for training in (False, True):
        backend.attend(torch.nn.Module().train(training), q, k, v, None, 0.5, indices=torch.tensor([[[0, 3]]]))
    taken = [{"indices", "attn_mask", dropout.KEY} & set(each.module.interface.tensors) for each in loads]
    assert taken == [{"indices"}, {"attn_mask", dropout.KEY}]
