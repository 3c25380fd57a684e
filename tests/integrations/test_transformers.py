"""The Transformers backend, on small random models with the head dims of the real ones."""

import copy
import functools
import sys

import pytest
import torch

import fmhagen
from fmhagen.loading.sources import module_of
from tests.support import fakes

pytest_plugins = ["tests.support.doubles"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated"),  # Inductor imports it
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),  # 5.17 has no other name for it
]
transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,  # with the usual 0.02, attention is nearly uniform and hides a wrong mask
    "pad_token_id": 0,
    "eos_token_id": None,
}
HYBRID = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
CONFIGS = {
    "llama": {"head_dim": 128},
    # Every token goes to every expert, as a rounding that changed the routing would drown the comparison.
    "gpt_oss": HYBRID | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma4_text": HYBRID | {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8},
    "gemma2": HYBRID | {"head_dim": 256, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
}
MODELS = ("llama", "gpt_oss", "gemma4_text")
PROMPT, STEPS = 150, 24
ONES = torch.ones(1, 8, dtype=torch.long)


@functools.cache
def models(kind, device):
    """One set of weights: with fmhagen, with eager attention in bf16, and with eager attention in fp32."""
    fmhagen.register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | CONFIGS[kind])
    options = {"experts_implementation": "eager"} if kind == "gpt_oss" else {}
    ours = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="fmhagen", dtype=torch.bfloat16, **options
    )
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):
            parameter.data.uniform_(0, 4)
        if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores: its trained norms are small
            parameter.data.fill_(0.125)
    eager = copy.deepcopy(ours.to(device).eval())
    eager.set_attn_implementation("eager")
    return ours, eager, copy.deepcopy(eager).float()


def tokens_and_mask(device, padding):
    torch.manual_seed(0)  # here, as `models` draws its weights only in whichever test comes first
    tokens = torch.randint(1, 128, (len(padding), PROMPT + STEPS), device=device)
    mask = torch.arange(PROMPT + STEPS, device=device) >= torch.tensor(padding, device=device)[:, None]
    return tokens * mask, mask.long()


def logits_by_phase(model, tokens, mask):
    """The prompt at once and then a token at a time, with the same tokens for every model."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, logits = transformers.DynamicCache(config=model.config), []
    for start, end in zip((0, *range(PROMPT, PROMPT + STEPS)), range(PROMPT, PROMPT + STEPS + 1), strict=True):
        step = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end], "past_key_values": cache}
        logits.append(model(tokens[:, start:end], **step).logits)
    return {"prefill": logits[0][mask[:, :PROMPT].bool()], "decoding": torch.cat(logits[1:], dim=1)}


def assert_as_close_as_eager(ours, eager, exact, label=""):
    """Both errors come mostly from the bf16 layers around attention, and differ by chance within a tenth."""
    errors = [float((logits.float() - exact).norm() / exact.norm()) for logits in (ours, eager)]
    print(f"{label}: relative error {errors[0]:.2e}, and eager bf16 {errors[1]:.2e}")
    assert errors[1] < 0.05, "the model is too sensitive to tell anything"
    assert errors[0] <= 1.1 * errors[1]


@pytest.mark.parametrize("padding", [(0, 0, 0), (0, 3, 140)], ids=["whole", "left-padded"])
@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_as_close_to_float32_as_eager_bf16(kind, padding, device):
    tokens, mask = tokens_and_mask(device, padding)
    runs = [logits_by_phase(model, tokens, mask) for model in models(kind, device)]
    for phase in runs[0]:
        assert_as_close_as_eager(*(run[phase] for run in runs), f"{kind} {phase}, padding {padding}")


def test_gemma4_has_its_real_head_dims(loads):
    with torch.no_grad():
        models("gemma4_text", torch.device("cpu"))[0](ONES)
    interfaces = [target.module.interface for target in loads]
    assert [(each.head_dim_qk, each.mask.left, each.mask.right) for each in interfaces] == [
        (256, 31, 0),
        (512, None, 0),
    ]


def test_a_model_on_meta_records_the_kernels_that_a_real_one_loads(loads, monkeypatch, tmp_path):
    def warm_up(model):
        for mask in (None, torch.tensor([[0] + [1] * 8], device=model.device)):
            cache = transformers.DynamicCache(config=model.config)
            for tokens, end in ((ONES, 8), (ONES[:, :1], 9)):
                seen = None if mask is None else mask[:, :end]
                model(tokens.to(model.device), attention_mask=seen, past_key_values=cache)

    real = models("gemma4_text", torch.device("cpu"))[0]
    with torch.no_grad():
        warm_up(real)
        monkeypatch.setenv("FMHAGEN_RECORD", str(tmp_path))
        monkeypatch.setenv("FMHAGEN_ARCH", "sm_90a")
        warm_up(copy.deepcopy(real).to("meta"))
    assert len(loads) == 6
    assert {module_of(spec).digest for spec in tmp_path.iterdir()} == {target.module.digest for target in loads}


def test_softcap(device):
    tokens, _ = tokens_and_mask(device, (0, 0, 0))
    assert_as_close_as_eager(*(model(tokens).logits for model in models("gemma2", device)), "gemma2")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", MODELS)
def test_generate(kind, cache, device):
    """The prompt ends just short of the window, so that the sliding caches fill up on the way.

    Greedy decoding repeats one token and its rounding errors, so many prompts are sampled to steady the comparison.
    """
    ours, *others = models(kind, device)
    tokens, mask = (tensor[:, :28] for tensor in tokens_and_mask(device, (0, 3, 27) * 8))
    options = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 12, "do_sample": True}
    result = ours.generate(tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
    assert_generated_as_eager(result, mask, others, f"{kind} generate, {cache} cache")


def assert_generated_as_eager(result, mask, others, label):
    steps = len(result.logits)
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    arguments = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    expected = [model(result.sequences[:, :-1], **arguments).logits[:, -steps:] for model in others]
    assert_as_close_as_eager(torch.stack(result.logits, dim=1), *expected, label)


def test_generate_compiles_its_steps_with_a_static_cache(device):
    ours, *others = models("llama", device)
    tokens, mask = (tensor[:, :28] for tensor in tokens_and_mask(device, (0, 3, 27)))
    backend = {} if device.type == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 12, "do_sample": False}
    result = ours.generate(tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
    assert ours._compiled_call is not None
    assert_generated_as_eager(result, mask, others, "llama generate, compiled")


def test_forward_traces_as_one_graph(device):
    ours = models("gemma4_text", device)[0]
    tokens, mask = tokens_and_mask(device, (0, 3, 140))
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    cache = transformers.DynamicCache(config=ours.config)  # torch 2.11 cannot trace how 5.27 makes this model's
    logits = compiled(tokens, attention_mask=mask, past_key_values=cache).logits
    assert torch.equal(logits, ours(tokens, attention_mask=mask).logits)


def test_a_compiled_model_still_sees_an_overlay(loads):
    ours = models("llama", torch.device("cpu"))[0]
    compiled, positions = torch.compile(ours, backend="eager"), torch.arange(8)[None]
    with torch.no_grad():
        assert torch.equal(compiled(ONES, position_ids=positions, use_cache=False).logits, ours(ONES).logits)
        tokens = positions + 1
        second = compiled(tokens, position_ids=positions % 4, use_cache=False).logits[:, 4:]
        assert torch.equal(second, ours(tokens[:, 4:]).logits)


def test_padding_on_both_sides_and_a_second_chunk(device):
    tokens, mask = tokens_and_mask(device, (0, 3, 140))
    mask[0, 120:] = 0

    def second_chunk(model):
        cache = model(tokens[:, :100], attention_mask=mask[:, :100]).past_key_values
        return model(tokens[:, 100:], attention_mask=mask, past_key_values=cache).logits[mask[:, 100:].bool()]

    assert_as_close_as_eager(*map(second_chunk, models("gpt_oss", device)), "gpt_oss, second chunk")


def test_a_padded_cache_is_read_in_place(loads, monkeypatch):
    keys, launch = [], fakes.TorchAttention.launch
    monkeypatch.setattr(
        fakes.TorchAttention, "launch", lambda self, *given: (keys.append(given[2]), launch(self, *given))
    )
    tokens, mask = tokens_and_mask("cpu", (0, 3, 140))
    with torch.no_grad():
        cache = models("llama", torch.device("cpu"))[0](tokens, attention_mask=mask).past_key_values
    assert [k.data_ptr() for k in keys] == [layer.keys.data_ptr() for layer in cache.layers]


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_encoders_with_right_padding(kind, loads):
    fmhagen.register_transformers()
    torch.manual_seed(0)
    own = {"local_attention": 16, "bos_token_id": 1, "cls_token_id": 1, "sep_token_id": 2} if kind != "bert" else {}
    config = transformers.AutoConfig.for_model(kind, **SMALL | own)
    eager = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=torch.bfloat16).eval()
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("fmhagen")
    tokens, mask = (tensor.flip(1) for tensor in tokens_and_mask("cpu", (0, 3, 140)))
    with torch.no_grad():
        runs = [
            model(tokens, attention_mask=mask)[0][mask.bool()] for model in (ours, eager, copy.deepcopy(eager).float())
        ]
    assert loads
    assert_as_close_as_eager(*runs)


REFUSED = {
    "4D tensor of booleans or floats": {"attention_mask": torch.ones(1, 1, 8, 8, dtype=torch.long)},
    "fmhagen cannot run .* attn_mask": {"attention_mask": torch.ones(1, 1, 8, 9, dtype=torch.bool)},
    "never stores attention weights": {"output_attentions": True},
    "takes no block_indices": {"block_indices": torch.zeros(1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_it_cannot_do_is_an_error(message, loads):
    with torch.no_grad(), pytest.raises(ValueError, match=message):
        models("llama", torch.device("cpu"))[0](ONES, **REFUSED[message])
    assert not loads


def test_a_mask_made_for_other_keys_is_refused(loads):
    config = models("llama", torch.device("cpu"))[0].config
    mask = transformers.masking_utils.create_causal_mask(config, torch.zeros(1, 8, 0), None, None)
    q, k, v = (torch.zeros(1, 2, seq, 64, dtype=torch.bfloat16) for seq in (8, 12, 12))
    with pytest.raises(ValueError, match="other queries or keys than its mask"):
        transformers.AttentionInterface()["fmhagen"](None, q, k, v, mask)


def test_overlays_that_change_nothing_leave_a_band():
    masks = transformers.masking_utils
    config = models("llama", torch.device("cpu"))[0].config
    causal = functools.partial(masks.create_causal_mask, config, torch.zeros(1, 8, 0), None, None)
    assert causal(block_sequence_ids=-ONES) == causal()
    assert causal(and_mask_function=masks.chunked_overlay(8, ONES[:, 0] - 1)) == causal()


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install 'transformers"):
        fmhagen.register_transformers()
