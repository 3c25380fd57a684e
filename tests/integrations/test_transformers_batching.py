"""Transformers' continuous batching, against eager attention on each whole sequence."""

import copy
import dataclasses
import re

import pytest
import torch

import fmhagen
from fmhagen.integrations.transformers import batching, pages
from tests.integrations.test_transformers import SMALL, models, transformers
from tests.support import fakes

pytest_plugins = ["tests.support.doubles"]
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

CPU = torch.device("cpu")
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
LENGTHS = (150, 1, 28, 70, 5, 33)  # round the window of 32, and over a step of 48 tokens
STEPS = 10


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Page tables start narrow, and so grow. Transformers' garbage collections would take most of the time."""
    monkeypatch.setattr(pages, "_FIRST_CAPACITY", 32)
    monkeypatch.setattr("gc.collect", lambda: 0)


def prompts_of(lengths, prefix=0):
    generator = torch.Generator().manual_seed(0)
    shared, *own = (torch.randint(1, 128, (n,), generator=generator).tolist() for n in (prefix, *lengths))
    return [shared + each for each in own]


def generate(model, prompts, page=16, copies=1, persistent=False, **changes):
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    options = {"page_size" if "page_size" in fields else "block_size": page, "num_blocks": 64, "max_batch_tokens": 48}
    options |= {"return_logprobs": True} | ({} if model.device.type == "cuda" else {"use_cuda_graph": False})
    sampling = {"do_sample": True, "num_return_sequences": copies} if copies > 1 else {"do_sample": False}
    config = transformers.GenerationConfig(max_new_tokens=STEPS, eos_token_id=-1, **sampling)
    settings = transformers.ContinuousBatchingConfig(**options | changes)
    results = model.generate_batch(prompts, config, settings, persistent_manager=persistent, progress_bar=False)
    return list(results.values())


def assert_as_eager(results, count, eager, exact, greedy=True):
    """Eager attention scores the same tokens, so that one near tie does not change all that follow."""
    assert [(each.error, len(each.generated_tokens)) for each in results] == [(None, STEPS)] * count
    sequences = [torch.tensor([each.prompt_ids + each.generated_tokens], device=exact.device) for each in results]
    tokens = torch.cat([each[0, -STEPS:, None] for each in sequences])
    rounded, wanted = (
        torch.cat([model(each[:, :-1]).logits[0, -STEPS:] for each in sequences]).float().log_softmax(1)
        for model in (eager, exact)
    )
    found = torch.tensor([each.logprobs for each in results], device=exact.device).view(-1, 1)
    error, noise = (float(each.square().mean().sqrt()) for each in (found - wanted.gather(1, tokens), rounded - wanted))
    same = int((tokens[:, 0] == rounded.argmax(1)).sum())
    print(f"log-probabilities are off by {error:.4f}, and eager bf16's by {noise:.4f}; {same} of {len(tokens)} tokens")
    assert error <= 1.5 * noise < 0.06
    if greedy:  # each token is the best one, or ties with it within eager's own rounding
        assert (wanted.amax(1, keepdim=True) - wanted.gather(1, tokens)).max() <= 2 * (rounded - wanted).abs().max()


NEWEST = pytest.mark.skipif(VERSION < (5, 27), reason="Transformers' cache has one head dim")


@pytest.mark.parametrize(
    ("kind", "page"),
    [("llama", 16), ("gpt_oss", 16), ("gpt_oss", 256), ("gemma2", 12), pytest.param("gemma4_text", 16, marks=NEWEST)],
)
def test_chunked_prefills_and_decodes(kind, page, device):
    """gpt-oss has a window and sinks, and Gemma 2 a window and a softcap. A ring may end within a page."""
    ours, *others = models(kind, device)
    assert_as_eager(generate(ours, prompts_of(LENGTHS), page), len(LENGTHS), *others)
    assert ours.config._attn_implementation == "fmhagen"


@pytest.mark.gpu
@pytest.mark.parametrize(("graphs", "overlap"), [(False, False), (True, False), (None, None)])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@torch.no_grad()
def test_cuda_graphs_and_asynchronous_steps(kind, graphs, overlap, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    ours, *others = copy.deepcopy(models(kind, torch.device("cuda")))
    if kind == "gpt_oss":
        ours.set_experts_implementation("grouped_mm")
    options = {"use_cuda_graph": graphs, "use_async_batching": overlap, "max_requests_per_batch": 4}
    assert_as_eager(generate(ours, prompts_of(LENGTHS * 2), **options), 2 * len(LENGTHS), *others)
    assert bool(replays) == (graphs is not False)


@pytest.mark.gpu
@torch.no_grad()
def test_the_first_steps_wait_for_their_inputs_to_be_cleared(monkeypatch):
    steps = batching.input_outputs.ContinuousBatchingIOs

    def reset_late(step, reset=steps.reset):
        torch.cuda._sleep(2_000_000)
        reset(step)

    monkeypatch.setattr(steps, "reset", reset_late)
    ours, *others = models("llama", torch.device("cuda"))
    assert_as_eager(generate(ours, prompts_of(LENGTHS)), len(LENGTHS), *others)


@pytest.mark.parametrize(("experts", "graphs"), [("eager", False), ("batched_mm", True)])
def test_cuda_graphs_are_the_default_unless_experts_are_eager(experts, graphs, monkeypatch):
    def decide(cb_config, is_attn_mask_needed, cuda_graph_requested):
        cb_config.use_cuda_graph = (not is_attn_mask_needed,) * 2

    model = copy.deepcopy(models("gpt_oss", CPU)[0])
    model.set_experts_implementation(experts)
    monkeypatch.setattr(batching.initialization, "decide_use_cuda_graphs", decide)
    assert model.init_continuous_batching().continuous_batching_config.cuda_graph_booleans == (graphs, graphs)


def test_a_number_of_blocks_alone_leaves_steps_their_usual_size():
    settings = transformers.ContinuousBatchingConfig(num_blocks=64)
    manager = copy.deepcopy(models("llama", CPU)[0]).init_continuous_batching(continuous_batching_config=settings)
    assert manager.continuous_batching_config.max_batch_tokens == 8192


def test_padded_steps(device, monkeypatch):
    """Transformers pads a compiled step as it does a CUDA graph's."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    ours, *others = models("gpt_oss", device)
    options = {"varlen_compile_config": transformers.CompileConfig(mode="default"), "q_padding_interval_size": 16}
    assert_as_eager(generate(ours, prompts_of(LENGTHS), **options, use_cuda_graph=False), len(LENGTHS), *others)


@pytest.fixture
def launches(monkeypatch):
    """The tensors of each, with a copy of its page table."""
    seen, run = [], fakes.TorchAttention.run

    def record(kernel, given, scale):
        if "page_table" in given:
            seen.append(given | {name: given[name].clone() for name in ("page_table", "seqlens_k")})
        run(kernel, given, scale)

    monkeypatch.setattr(fakes.TorchAttention, "run", record)
    return seen


@torch.no_grad()
def test_shared_prefixes_are_read_in_place(loads, launches):
    ours, *others = models("llama", CPU)
    assert_as_eager(generate(ours, prompts_of((20, 3, 9, 40), prefix=50)), 4, *others)
    assert len({each["k"].data_ptr() for each in launches}) == ours.config.num_hidden_layers
    full = next(each for each in launches if (each["seqlens_k"] > 50).sum() == 4)
    assert len(full["page_table"][:, :3].unique()) == 3


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_forked_requests(kind, device):
    ours, *others = models(kind, device)
    count = 2 if VERSION == (5, 17) else 6  # it returns no forks
    assert_as_eager(generate(ours, prompts_of((40, 70)), copies=3), count, *others, greedy=False)


def build(kind, dtype=torch.bfloat16, **changes):
    fmhagen.register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="fmhagen", dtype=dtype).eval()


@pytest.mark.skipif(VERSION < (5, 25), reason="Transformers has no paged cache of latents")
def test_a_cache_of_latents(device):
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    ours = build("deepseek_v3", **sizes).to(device)
    eager = copy.deepcopy(ours)
    eager.set_attn_implementation("eager")
    assert_as_eager(generate(ours, prompts_of(LENGTHS)), len(LENGTHS), eager, copy.deepcopy(eager).float())


@pytest.mark.filterwarnings("ignore:.*computes attention itself")
@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"dtype": torch.float32}, "its cache would be in torch.float32"),
        ("bloom", {}, "it computes attention or a mask itself"),
        ("llama4_text", {"intermediate_size_mlp": 64}, "Transformers has no paged cache for its chunked_attention"),
        ("diffllama", {}, "its layers do not each call attention once"),
        ("roberta", {"is_decoder": True}, "it does not place tokens by position_ids"),
        ("gemma2", {"use_bidirectional_attention": True}, "it is not causal"),
        ("llama", {"sliding_window": 8}, "the mask of its layer 0 is not the causal band"),
        ("stablelm", {}, "the model does not pass it the step's arguments"),
    ],
)
def test_a_model_that_cannot_run_is_refused_at_once(kind, changes, cause):
    with pytest.raises(ValueError, match=f"fmhagen cannot run .* in continuous batching, as {cause}"):
        generate(build(kind, **changes), [[1, 2]])


def test_a_layer_that_does_not_fit_the_cache_fails_its_requests(loads):
    model = copy.deepcopy(models("gpt_oss", CPU)[0])
    model.model.layers[0].self_attn.sliding_window = 8
    (result,) = generate(model, [[1, 2]])
    assert re.search("fmhagen cannot run GptOssAttention .* sliding_window is 8, and the cache's is 32", result.error)


@torch.no_grad()
def test_a_persistent_manager_serves_again_but_not_another_backend(loads):
    ours, *others = models("llama", CPU)
    ours = copy.deepcopy(ours)
    for lengths in ((20, 3, 7), (4, 60, 30)):
        assert_as_eager(generate(ours, prompts_of(lengths), persistent=True), 3, *others)
    ours.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match=r"fmhagen cannot run .* attn_implementation has changed"):
        generate(ours, [[1, 2]])


@torch.no_grad()
def test_other_backends_are_left_alone(loads):
    _, eager, exact = models("llama", CPU)
    model = copy.deepcopy(eager)
    model.set_attn_implementation("paged|eager")
    assert_as_eager(generate(model, prompts_of(LENGTHS[2:])), 4, eager, exact)
    assert not loads
