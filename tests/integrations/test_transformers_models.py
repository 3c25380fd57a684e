"""Models that use their masks in unusual ways. They run in fp32 on the reference, where any wrong mask shows."""

import inspect
import warnings

import pytest
import torch

import fmhagen

transformers = pytest.importorskip("transformers")

from fmhagen.integrations.transformers import backend  # noqa: E402
from tools.sweep_transformers.compare import TOLERANCE  # noqa: E402
from tools.sweep_transformers.models import build  # noqa: E402
from tools.sweep_transformers.stand_in import StandIn  # noqa: E402

pytest_plugins = ["tests.support.doubles"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit.script(_method)?` is deprecated"),
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),
]

SMALL = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = SMALL | {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 32, "eos_token_id": None}
HYBRID = DECODER | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
SHARED_KV = HYBRID | {
    "num_hidden_layers": 4,
    "layer_types": HYBRID["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
}
LLAMA4 = DECODER | {"num_local_experts": 2, "intermediate_size_mlp": 64, "attention_chunk_size": 24}
# With a static cache, `generate` passes an argument that the chunked mask of 5.17 lacks, under any attention.
CHUNKED_MASK = inspect.signature(transformers.masking_utils.create_chunked_causal_mask)
CHUNKED_CACHES = ["dynamic", "static"] if "block_sequence_ids" in CHUNKED_MASK.parameters else ["dynamic"]
BEIT = {"image_size": 32, "intermediate_size": 64, "use_relative_position_bias": True}
SPARSE = {"intermediate_size": 64, "num_key_value_heads": 2, "first_k_dense_replace": 2, "index_n_heads": 2}
TOKENS = torch.randint(3, 128, (3, 40), generator=torch.Generator().manual_seed(0))
PADDED = (torch.arange(40) >= torch.tensor([[0], [3], [30]])).long()


@pytest.fixture(autouse=True)
def _registered(loads):
    fmhagen.register_transformers()
    with torch.no_grad():
        yield


def model_of(name, values, implementation="fmhagen", dtype=torch.float32):
    model_class = getattr(transformers, name)
    return build(model_class, model_class.config_class(**values), implementation, dtype)


def assert_as_eager(name, values, run):
    with StandIn().installed() as stand_in:
        ours, eager = (run(model_of(name, values, implementation)) for implementation in ("fmhagen", "eager"))
    assert stand_in.calls
    assert (ours - eager).norm() < TOLERANCE * eager.norm()
    return stand_in.calls


def test_a_window_that_no_mask_has_is_not_applied():
    text = HYBRID | {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 16, "global_head_dim": 32}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "position_embedding_size": 8}
    values = {"text_config": text, "vision_config": vision | {"model_type": "gemma4_vision"}, "canvas_length": 8}
    assert_as_eager(
        "DiffusionGemmaForBlockDiffusion", values, lambda model: model(TOKENS, decoder_input_ids=TOKENS[:, :8]).logits
    )


def test_a_layer_that_does_not_say_it_is_causal_is_not():
    states = torch.randn(3, 20, 64, generator=torch.Generator().manual_seed(0))
    values = DECODER | {"cross_attention_layers": [1]}
    assert_as_eager("MllamaTextModel", values, lambda model: model(TOKENS[:, :12], cross_attention_states=states)[0])


def test_a_causal_layer_with_no_mask_is_refused_where_eager_and_sdpa_differ():
    layer = model_of("LlamaModel", DECODER).layers[0].self_attn
    foreign = torch.nn.Module()
    foreign.is_causal = True
    q, k, v = torch.randn(3, 1, 2, 8, 32)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    with StandIn().installed():
        with pytest.raises(ValueError, match=r"fmhagen cannot tell what LlamaAttention sees"):
            backend.attend(layer, q, k, v, None)
        torch.testing.assert_close(backend.attend(layer, q, k, v, None, is_causal=True)[0], expected)
        torch.testing.assert_close(backend.attend(foreign, q, k, v, None)[0], expected)
        torch.testing.assert_close(backend.attend(layer, q[:, :, -1:], k, v, None)[0], expected[:, -1:])


def test_a_foreign_causal_layer_with_no_mask_keeps_its_window():
    foreign = torch.nn.Module()
    foreign.is_causal = True
    q, k, v = torch.randn(3, 1, 2, 8, 32)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.ones(8, 8).bool().tril().triu(-2))
    with StandIn().installed():
        out, _ = backend.attend(foreign, q, k, v, None, sliding_window=3)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_a_mask_that_no_layer_gets_is_not_refused():
    """Qwen2-MoE always makes a sliding mask, and its window is 0 unless it has sliding layers."""
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    values = DECODER | experts | {"shared_expert_intermediate_size": 16}
    assert_as_eager("Qwen2MoeForCausalLM", values, lambda model: model(TOKENS).logits)


def test_left_padding_that_a_convolution_reads():
    values = DECODER | {"num_hidden_layers": 4, "lru_width": 64, "attention_window_size": 16}
    assert_as_eager(
        "RecurrentGemmaForCausalLM", values, lambda model: model(TOKENS, attention_mask=PADDED).logits[PADDED.bool()]
    )


def generated_logits(model, tokens, mask, cache, **options):
    options |= {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens, attention_mask=mask, cache_implementation=cache, **options).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", [torch.ones_like(PADDED), PADDED], ids=["whole", "padded"])
def test_generate_with_layers_that_share_keys(mask, cache):
    assert_as_eager("Gemma4ForCausalLM", SHARED_KV, lambda model: generated_logits(model, TOKENS, mask, cache))


@pytest.mark.parametrize("kept", [0, 1, 5, 50])
def test_the_last_logits_of_rows_with_right_padding(kept):
    mask = PADDED.flip(1)
    real = mask[:, -kept:].bool()
    assert_as_eager(
        "Gemma4ForCausalLM", SHARED_KV, lambda model: model(TOKENS, attention_mask=mask, logits_to_keep=kept)[0][real]
    )


def test_a_sliced_mask_traces_as_one_graph():
    model = model_of("Gemma4ForCausalLM", SHARED_KV, dtype=torch.bfloat16)
    arguments = {"input_ids": TOKENS, "attention_mask": PADDED, "logits_to_keep": 2}
    compiled, eager = (
        run(**arguments, past_key_values=transformers.DynamicCache(config=model.config)).logits
        for run in (torch.compile(model, fullgraph=True, backend="eager"), model)
    )
    assert torch.equal(compiled, eager)


@pytest.mark.parametrize("mask", [torch.ones_like(PADDED), PADDED, PADDED.flip(1)], ids=["whole", "left", "right"])
def test_bidirectional_gemma(mask):
    values = HYBRID | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 32}
    assert_as_eager("Gemma3ForCausalLM", values, lambda model: model(TOKENS, attention_mask=mask).logits[mask.bool()])


@pytest.mark.parametrize("cache", CHUNKED_CACHES)
def test_a_sequence_inside_one_chunk(cache):
    tokens, mask = TOKENS[:2, :20], PADDED[:2, :20]
    calls = assert_as_eager("Llama4ForCausalLM", LLAMA4, lambda model: generated_logits(model, tokens, mask, cache))
    assert all("cu_seqlens_q" in options for options in calls)


@pytest.mark.filterwarnings("ignore:.*computes attention itself")
@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("BloomModel", {}, "uses its attention mask as a tensor"),
        ("MptModel", {}, "uses its attention mask as a tensor"),
        ("MPNetModel", {}, "uses its attention mask as a tensor"),
        ("FalconModel", {"alibi": True}, "uses its attention mask as a tensor|computes attention itself"),
        ("GPTNeoModel", {"attention_types": [[["global"], 2]]}, "GPTNeoSelfAttention computes attention itself"),
        ("LlamaModel", {"head_dim": 20}, "(?s)fmhagen cannot run the attention of LlamaAttention.*multiple of 8"),
    ],
)
def test_a_refusal_names_fmhagen_and_the_cause(name, values, cause):
    with pytest.raises(ValueError, match=cause) as refused:
        model_of(name, SMALL | values, dtype=torch.bfloat16)(TOKENS)
    assert "fmhagen" in str(refused.value)


def test_a_model_that_never_calls_fmhagen_says_so():
    with pytest.warns(UserWarning, match="DebertaV2Model computes attention itself, so fmhagen does not run"):
        model_of("DebertaV2Model", SMALL)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model_of("DebertaV2Model", SMALL, "eager")
        model_of("BertModel", SMALL)


@pytest.mark.parametrize("mask", [torch.ones_like(PADDED), PADDED], ids=["whole", "padded"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Gemma4ForCausalLM", SHARED_KV),
        ("RecurrentGemmaForCausalLM", DECODER | {"num_hidden_layers": 3, "lru_width": 64}),
    ],
)
def test_no_layer_reads_a_value_on_the_host(name, values, mask, monkeypatch):
    """The mask is made from real tensors, and reaches each layer on meta, where a read is an error."""
    layers = []

    def on_meta(module, *arguments, **options):
        arguments = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), arguments)
        layers.append(module)
        return torch.zeros(backend.attend(module, *arguments, **options)[0].shape), None

    monkeypatch.setattr(backend, "attention", lambda q, k, v, **_: q.new_empty((*q.shape[:-1], v.shape[-1])))
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fmhagen", on_meta)
    assert model_of(name, values)(TOKENS, attention_mask=mask).logits.shape[:2] == TOKENS.shape
    assert layers


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("name", "values"), [("Gemma4ForCausalLM", SHARED_KV), ("BertModel", SMALL)])
def test_a_model_on_meta_reads_no_values(name, values, padded, monkeypatch):
    ragged = []

    def attention(q, k, v, **options):
        ragged.append("cu_seqlens_q" in options)
        return q.new_empty((*q.shape[:-1], v.shape[-1]))

    monkeypatch.setattr(backend, "attention", attention)
    with torch.device("meta"):
        model = model_of(name, values, dtype=torch.bfloat16)
    result = model(TOKENS.to("meta"), attention_mask=PADDED.to("meta") if padded else None)[0]
    assert result.is_meta and result.shape[:2] == TOKENS.shape
    assert ragged == [padded] * values["num_hidden_layers"]
