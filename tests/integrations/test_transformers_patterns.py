"""Models whose layers see more than a band: images, chunks, mask tensors, biases and chosen keys."""

import copy

import pytest
import torch

import fmhagen

transformers = pytest.importorskip("transformers")

from fmhagen.integrations.transformers import backend  # noqa: E402
from tests.integrations import test_transformers_models as unusual  # noqa: E402
from tests.integrations.test_transformers import assert_as_close_as_eager, models, tokens_and_mask  # noqa: E402
from tests.integrations.test_transformers_models import (  # noqa: E402
    DECODER,
    HYBRID,
    LLAMA4,
    PADDED,
    SHARED_KV,
    SMALL,
    TOKENS,
    assert_as_eager,
    generated_logits,
    model_of,
)

pytest_plugins = ["tests.support.doubles"]
pytestmark = unusual.pytestmark

IMAGES = "k_pos <= q_pos or block[q_pos] == block[k_pos] and block[q_pos] >= 0"
CHUNKS = "chunk[q_pos] == chunk[k_pos]"
WHOLE = torch.ones_like(PADDED)
HOLES = PADDED * (torch.arange(40) % 7 != 2)
# The first image is longer than the window.
KINDS = torch.tensor([[0] * 4 + [1] * 20 + [0] * 2 + [1] * 10 + [0] * 4, [0] * 40, [0] * 32 + [1] * 8])
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA3, GEMMA4 = "Gemma3ForConditionalGeneration", "Gemma4ForConditionalGeneration"
GEMMAS = {
    GEMMA3: ("token_type_ids", {"text_config": HYBRID, "vision_config": TOWER}),
    GEMMA4: ("mm_token_type_ids", {"text_config": SHARED_KV | {"use_bidirectional_attention": "vision"}}),
}
T5 = {"vocab_size": 128, "d_model": 64, "d_kv": 64, "d_ff": 64, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
T5 |= {"decoder_start_token_id": 0, "eos_token_id": None}
V32 = SMALL | unusual.SPARSE | {"q_lora_rank": 32, "kv_lora_rank": 32, "index_topk": 8, "eos_token_id": None}
V4 = DECODER | {"q_lora_rank": 32, "o_groups": 1, "o_lora_rank": 32, "sliding_window": 8, "head_dim": 64}
V4 |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "mlp_layer_types": ["moe"] * 2, "hc_sinkhorn_iters": 2}
V4 |= {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 3}
V4 |= {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
V4 |= {"layer_types": list(V4["compress_rates"])}


@pytest.fixture(autouse=True)
def _registered():
    fmhagen.register_transformers()


@pytest.fixture
def exactly(loads):
    """Compares with eager attention in fp32, and returns what narrowed each call."""
    with torch.no_grad():
        yield lambda *arguments: [narrowing(options) for options in assert_as_eager(*arguments)]


def narrowing(options):
    return " + ".join(options[n] if n == "where" else n for n in ("where", "attn_mask", "indices") if n in options)


def gradients(model, **inputs):
    with torch.enable_grad():
        out = model.train()(**inputs)[0]
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
        if (mask := inputs.get("attention_mask")) is not None and mask.shape == out.shape[:2]:
            weights = weights * mask[..., None]
        (out * weights).sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def joined(tensors):
    return torch.cat([each.flatten() for each in tensors.values()])


@pytest.mark.parametrize(("name", "cache", "mask"), [(GEMMA3, "static", PADDED), (GEMMA4, "dynamic", WHOLE)])
def test_generate_after_images(name, cache, mask, exactly):
    """With a static cache, Gemma 4 on Transformers 5.17 leaves its images out of the mask, under any attention."""
    keyword, values = GEMMAS[name]
    calls = exactly(name, values, lambda model: generated_logits(model, TOKENS, mask, cache, **{keyword: KINDS}))
    assert calls[0] == (IMAGES if mask is WHOLE else f"({IMAGES}) and present[k_pos]")
    assert not calls[-1] and not any("attn_mask" in each for each in calls)


@pytest.mark.parametrize("name", GEMMAS)
def test_training_on_images_in_packed_rows(name, exactly):
    keyword, values = GEMMAS[name]
    inputs = {"input_ids": TOKENS, keyword: KINDS, "position_ids": torch.arange(40)[None] % 25, "use_cache": False}
    calls = exactly(name, values, lambda model: joined(gradients(model, **inputs)))
    assert calls[0] == f"({IMAGES}) and sequence[q_pos] == sequence[k_pos]"


def test_images_in_rows_whose_packing_the_mask_overlooks(loads):
    keyword, values = GEMMAS[GEMMA3]
    model, positions = model_of(GEMMA3, values).train(), torch.arange(40)[None] % 25
    with torch.no_grad(), unusual.StandIn().installed():
        cache = transformers.DynamicCache(config=model.config)
        packed = model(TOKENS, position_ids=positions, past_key_values=cache, **{keyword: KINDS}).logits
        alone = model(TOKENS[:, 25:], **{keyword: KINDS[:, 25:]}).logits
    torch.testing.assert_close(packed[:, 25:], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("cache", unusual.CHUNKED_CACHES)
@pytest.mark.parametrize("length", [22, 40])
def test_generate_across_chunks(length, cache, exactly):
    tokens, mask = TOKENS[:2, :length], PADDED[:2, :length]
    calls = exactly("Llama4ForCausalLM", LLAMA4, lambda model: generated_logits(model, tokens, mask, cache))
    assert (calls[0] == "") == (length <= 24) and calls[-1].startswith(CHUNKS)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_padding_between_tokens(cache, exactly):
    calls = exactly("Gemma4ForCausalLM", SHARED_KV, lambda model: generated_logits(model, TOKENS, HOLES, cache))
    assert set(calls) == {"present[k_pos]"}


@pytest.mark.parametrize(
    ("name", "values"),
    [("BertModel", SMALL), ("RecurrentGemmaForCausalLM", DECODER | {"num_hidden_layers": 4, "lru_width": 64})],
)
def test_padding_between_tokens(name, values, exactly):
    assert set(exactly(name, values, lambda model: model(TOKENS, attention_mask=HOLES)[0][HOLES.bool()])) == {
        "present[k_pos]"
    }


@pytest.mark.parametrize("boolean", [False, True])
def test_a_4d_mask(boolean, exactly):
    """Eager attention would add a boolean one."""
    generator = torch.Generator().manual_seed(0)
    seen = (torch.rand(3, 1, 40, 40, generator=generator) < 0.5) | torch.eye(40).bool()
    bias = torch.zeros(()) if boolean else torch.randn(1, 2, 40, 40, generator=generator)
    additive = torch.where(seen, bias, torch.finfo(torch.float32).min)

    def run(model):
        return model(TOKENS, seen if boolean and model.config._attn_implementation == "fmhagen" else additive)[0]

    assert set(exactly("LlamaModel", DECODER, run)) == {"attn_mask"}


def test_rows_that_an_additive_mask_hides_whole(exactly):
    seen = (PADDED[:, None, :, None] * PADDED[:, None, None, :]).bool()
    additive = torch.where(seen, 0, torch.finfo(torch.float32).min)
    assert set(exactly("LlamaModel", DECODER, lambda model: model(TOKENS, additive)[0])) == {"attn_mask"}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_position_biases(cache, exactly):
    calls = exactly("T5ForConditionalGeneration", T5, lambda model: generated_logits(model, TOKENS, PADDED, cache))
    assert set(calls) == {"attn_mask", "present[k_pos] + attn_mask"}


def test_position_biases_get_their_gradients(exactly):
    def run(model):
        found = gradients(model, input_ids=TOKENS, attention_mask=PADDED.flip(1), decoder_input_ids=TOKENS[:, :9])
        return joined({name: each for name, each in found.items() if "relative_attention_bias" in name})

    exactly("T5ForConditionalGeneration", T5, run)


def test_a_model_that_adds_its_bias_to_the_mask(exactly):
    image = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert set(exactly("BeitModel", SMALL | unusual.BEIT, lambda model: model(image)[0])) == {"attn_mask"}


@pytest.mark.parametrize(
    ("name", "values", "ways"),
    [("DeepseekV32ForCausalLM", V32, {"attn_mask", "indices"}), ("DeepseekV4ForCausalLM", V4, {"attn_mask"})],
)
def test_sparse_selections(name, values, ways, exactly):
    """A prefill has too few heads for each key to repay gathering, and a decode step reads less by it."""

    def run(model):
        logits = generated_logits(model, TOKENS, PADDED, "dynamic")
        return torch.cat([logits.flatten(), joined(gradients(model, input_ids=TOKENS, use_cache=False)) / 100])

    assert set(exactly(name, values, run)) == ways


def test_chosen_keys_are_a_mask_where_gradients_must_be_deterministic(exactly):
    torch.use_deterministic_algorithms(True)
    try:
        ways = exactly("DeepseekV32ForCausalLM", V32, lambda model: generated_logits(model, TOKENS, PADDED, "dynamic"))
        assert set(ways) == {"attn_mask"}
    finally:
        torch.use_deterministic_algorithms(False)


def test_chosen_keys_beside_a_bias(loads):
    q, k, v, bias = torch.randn(4, 1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    indices = torch.tensor([[[0, 3, -1, 8]] * 8])
    only = bias.masked_fill(~torch.isin(torch.arange(8), indices), -torch.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, only).transpose(1, 2)
    with unusual.StandIn().installed():
        torch.testing.assert_close(backend.attend(None, q, k, v, bias, indices=indices)[0], expected)
        with pytest.raises(RuntimeError, match="fmhagen takes chosen keys only with a mask that shows or hides"):
            backend.attend(None, q[:, :, :1], k, v, bias[:, :1, :1], indices=indices[:, :1])
        with pytest.raises(ValueError, match=r"fmhagen .* indices must be \(batch, queries, chosen\)"):
            backend.attend(None, q, k, v, bias, indices=indices[None])


@pytest.mark.parametrize(("name", "values"), [("T5EncoderModel", T5 | {"num_layers": 1}), ("DeepseekV32Model", V32)])
def test_a_pass_traces_as_one_graph(name, values, loads):
    model = model_of(name, values | {"num_hidden_layers": 1}, dtype=torch.bfloat16)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")(TOKENS, PADDED)[0]
        assert torch.equal(compiled, model(TOKENS, PADDED)[0])


def test_a_compiled_layer_takes_a_mask_that_was_made_outside(loads):
    """As in `generate`, with a static cache."""
    model = model_of("LlamaModel", DECODER | {"num_hidden_layers": 1}, dtype=torch.bfloat16)
    mask = transformers.masking_utils.create_causal_mask(model.config, torch.zeros(3, 40, 0), HOLES, None)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert torch.equal(compiled(TOKENS, mask)[0], model(TOKENS, HOLES)[0])
        with pytest.raises(RuntimeError, match=r"fmhagen cannot read attention_mask .* no padding between tokens"):
            compiled(TOKENS, HOLES)


# The rest run the kernels, where there is a GPU.


def in_three_ways(name, values, device):
    """With fmhagen, with eager attention in bf16, and with eager attention in fp32."""
    ours, eager = (model_of(name, values, each, torch.bfloat16).to(device) for each in ("fmhagen", "eager"))
    return ours, eager, copy.deepcopy(eager).float()


def assert_gradients_as_close_as_eager(runs, part):
    ours, eager, exact = (joined({name: each for name, each in run.items() if part in name}).float() for run in runs)
    assert (eager - exact).norm() < 0.1 * exact.norm(), "the model is too sensitive to tell anything"
    assert (ours - exact).norm() <= 1.25 * (eager - exact).norm()


def test_gemma4_sees_images(device):
    tokens, _ = tokens_and_mask(device, (0, 0, 0))
    blocks = torch.tensor([-1] * 9 + [0] * 130 + [-1] * 5 + [1] * 30, device=device).expand(3, -1)
    make = transformers.models.gemma4.modeling_gemma4.create_masks_for_vision_model

    def run(model):
        masks = make(model.config, model.get_input_embeddings()(tokens), None, None, None, blocks)
        return model(tokens, attention_mask=masks).logits

    assert_as_close_as_eager(*map(run, models("gemma4_text", device)), "gemma4_text, images")


def test_llama_under_a_boolean_mask(device):
    tokens, _ = tokens_and_mask(device, (0, 0, 0))
    seen = (torch.rand(3, 1, 174, 174, device=device) < 0.1) | torch.eye(174, device=device).bool()
    ours, *others = models("llama", device)
    expected = [model(tokens, torch.where(seen, 0, -torch.inf).to(model.dtype)).logits for model in others]
    assert_as_close_as_eager(ours(tokens, seen).logits, *expected, "llama, 4D mask")


def test_llama4_trains_and_decodes_in_chunks(device):
    tokens, _ = tokens_and_mask(device, (0, 0, 0))
    runs, steps = [], []
    for model in in_three_ways("Llama4ForCausalLM", LLAMA4 | {"head_dim": 128, "moe_layers": []}, device):
        cache = transformers.DynamicCache(config=model.config)
        runs.append(gradients(model, input_ids=tokens[:, :160], past_key_values=cache))
        steps.append(torch.cat([model(each, past_key_values=cache).logits for each in tokens[:, 160:].split(1, 1)]))
    assert_gradients_as_close_as_eager(runs, "self_attn")
    assert_as_close_as_eager(*steps, "llama4, decoding")


def test_t5_trains_its_bias(device):
    tokens, mask = (each.flip(1) for each in tokens_and_mask(device, (0, 3, 140)))
    three = in_three_ways("T5EncoderModel", T5, device)
    for model in three:
        for name, parameter in model.named_parameters():
            if name.endswith("q.weight"):  # T5 does not scale its scores
                parameter.div_(8)
    runs = [gradients(model, input_ids=tokens, attention_mask=mask) for model in three]
    assert_gradients_as_close_as_eager(runs, "SelfAttention")
    assert_gradients_as_close_as_eager(runs, "relative_attention_bias")


def test_deepseek_v32_attends_to_its_chosen_keys(device):
    """All three get one selection, as a rounding that changed it would drown the comparison."""
    tokens, mask = tokens_and_mask(device, (0, 3, 140))
    chosen, runs = [], []
    for model in in_three_ways("DeepseekV32Model", V32 | {"num_hidden_layers": 1, "index_topk": 70}, device):
        model.layers[0].self_attn.indexer.register_forward_hook(lambda *call: chosen.append(call[2]) or chosen[0])
        runs.append(model(tokens, mask)[0][mask.bool()])
    assert_as_close_as_eager(*runs, "deepseek_v32")


def test_deepseek_v4_attends_to_its_compressed_keys(device):
    tokens, _ = tokens_and_mask(device, (0, 0, 0))
    values = V4 | {"head_dim": 512, "layer_types": ["heavily_compressed_attention"] * 2}
    assert_as_close_as_eager(*(model(tokens)[0] for model in in_three_ways("DeepseekV4Model", values, device)), "v4")
