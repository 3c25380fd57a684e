"""What fmhagen costs a PyTorch program, and what it gains a model. Run as `python -m benchmarks.pytorch`.

load: the time to load a kernel from FMHAGEN_BUNDLE, or from the cache, which a first run fills.
host: the host's time for a warm call, beside torch's SDPA, and for a call with a new shape.
prefill: a Gemma 4 text model on 16k tokens, under each attention that Transformers offers for it.
"""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import scaled_dot_product_attention

import fmhagen
from fmhagen.runtime.call.kernel import Kernel

Step = dict[str, Any]  # the arguments of one call

TOKENS = 16384
STEPS = 4096  # more than `host_seconds` makes calls
SMALL_BLOCKS = {"BLOCK_M": 64, "BLOCK_N": 32, "num_stages": 2, "num_warps": 8}  # the best found for head_dim 512
# Each is an attn_implementation and further arguments of the model. FlashAttention refuses head_dim 512.
ATTENTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "fmhagen": ("fmhagen", {}),
    "eager": ("eager", {}),
    "sdpa": ("sdpa", {}),
    "flex_attention": ("flex_attention", {}),
    "flex_attention, small blocks": ("flex_attention", {"kernel_options": SMALL_BLOCKS}),
}


def load() -> None:
    for module in ("tvm_ffi", "fmhagen.api.load", "fmhagen.api.functional"):
        importlib.import_module(module)
    q, k, v = _inputs(128)
    torch.cuda.synchronize()
    start = time.perf_counter()
    kernel = fmhagen.load("hd128_causal_sm90")
    loaded = time.perf_counter()
    kernel(q, k, v)
    torch.cuda.synchronize()
    called = time.perf_counter()
    fmhagen.attention(q, k, v, causal=True)
    torch.cuda.synchronize()
    print(f"first load: {(loaded - start) * 1e3:.1f} ms, and its first call {(called - loaded) * 1e3:.1f} ms")
    print(f"then the first call of attention, load included: {(time.perf_counter() - called) * 1e3:.1f} ms")


def host() -> None:
    kernel = fmhagen.load("hd128_causal_sm90")
    for seq_q, seq_k in ((128, 128), (1, 128), (1, 8192)):
        (q, _, _), (_, k, v) = _inputs(seq_q), _inputs(seq_k)
        print(f"{seq_q} queries, {seq_k} keys")
        for name, seconds in host_seconds(_host_calls(q, k, v, kernel)).items():
            print(f"  {name:<30} {seconds * 1e6:5.1f} us")
    for title, steps in (("a dense cache that grows", _growing_cache()), ("a ragged, paged step", _serving_steps())):
        print(f"attention on {title}")
        for name, seconds in host_seconds(_step_calls(steps)).items():
            print(f"  {name:<30} {seconds * 1e6:5.1f} us")


def _step_calls(steps: Sequence[Step]) -> dict[str, Callable[[], object]]:
    unseen = iter(steps[1:])
    return {"warm": lambda: fmhagen.attention(**steps[0]), "a new shape": lambda: fmhagen.attention(**next(unseen))}


def _growing_cache() -> list[Step]:
    (q, _, _), (_, k, v) = _inputs(1), _inputs(2 * STEPS)
    return [{"q": q, "k": k[:, :length], "v": v[:, :length]} for length in range(STEPS, 2 * STEPS)]


def _serving_steps() -> list[Step]:
    """No two have both the same batch and the same tokens. Each is a prompt, then sequences of one query."""
    page, pages, most = 64, 16, 64
    q = _inputs(page * pages)[0][0]
    _, k, v = (each.view(-1, page, *q.shape[1:]) for each in _inputs(most * pages * page))
    table = torch.arange(most * pages, dtype=torch.int32, device=q.device).view(most, pages)
    lengths = torch.full_like(table[:, 0], page * pages)
    steps = []
    for index in range(STEPS):
        batch, tokens = 1 + index % most, 512 + index // most
        starts = torch.tensor([0, *range(tokens - batch + 1, tokens + 1)], dtype=torch.int32, device=q.device)
        batched = {"cu_seqlens_q": starts, "seqlens_k": lengths[:batch], "page_table": table[:batch]}
        steps.append({"q": q[:tokens], "k": k, "v": v, "causal": True, **batched})
    return steps


def _host_calls(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: Kernel) -> dict[str, Callable[[], object]]:
    causal = q.shape[1] > 1  # a single query is the last of its sequence, and sees every key
    q_t, k_t, v_t = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return {
        "torch's SDPA": lambda: scaled_dot_product_attention(q_t, k_t, v_t, is_causal=causal),
        "attention": lambda: fmhagen.attention(q, k, v, causal=causal),
        "scaled_dot_product_attention": lambda: fmhagen.scaled_dot_product_attention(q_t, k_t, v_t, is_causal=causal),
        **({"a loaded kernel": lambda: kernel(q, k, v)} if causal else {}),
    }


def host_seconds(calls: Mapping[str, Callable[[], object]], rounds: int = 21, burst: int = 100) -> dict[str, float]:
    """Bursts are too short to fill the GPU's queue, so the host never waits in one."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            samples[name].append((time.perf_counter() - start) / burst)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def prefill() -> None:
    report_prefill(prefills())


def prefills() -> dict[str, Callable[[], torch.Tensor]]:
    """A warm forward pass, to the last token's logits, for each attention that can run it."""
    import transformers

    fmhagen.register_transformers()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Gemma4TextConfig(), dtype=torch.bfloat16)
        tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    for layer in model.eval().model.layers:  # random weights would give unscaled scores a spread of 16 and more
        layer.self_attn.q_norm.weight.data.fill_(layer.self_attn.head_dim**-0.5)
        if layer.self_attn.head_dim < 512:
            layer.self_attn.register_forward_pre_hook(_with_default_blocks, with_kwargs=True)

    masks = {"flex_attention": block_masks(model.config.sliding_window, tokens)}

    @torch.no_grad()
    def forward(implementation: str, arguments: dict[str, Any]) -> torch.Tensor:
        model.config._attn_implementation = implementation
        mask = masks.get(implementation)
        logits: torch.Tensor = model(tokens, attention_mask=mask, logits_to_keep=1, **arguments).logits
        return logits.float()

    ready: dict[str, Callable[[], torch.Tensor]] = {}
    for name, attention in ATTENTIONS.items():
        try:
            forward(*attention)
        except RuntimeError as error:
            print(f"{name} cannot run: {str(error)[:300]}")
        else:
            ready[name] = functools.partial(forward, *attention)
    return ready


def _with_default_blocks(layer: torch.nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Transformers gives every layer the same kernel options, and small blocks would slow the narrow ones."""
    return arguments, options | {"kernel_options": None}


def block_masks(window: int, tokens: torch.Tensor) -> dict[str, BlockMask]:
    """Built once and outside the timing, in flex_attention's favour. Transformers' own are very slow to compile."""
    seq = tokens.shape[1]

    def band(keys: int) -> BlockMask:
        return create_block_mask(lambda _b, _h, q, k: (k <= q) & (q - k < keys), None, None, seq, seq, tokens.device)

    return {"full_attention": band(seq), "sliding_attention": band(window)}


def report_prefill(contenders: Mapping[str, Callable[[], torch.Tensor]], rounds: int = 3) -> None:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    logits = {}
    for _ in range(rounds):
        for name, forward in contenders.items():
            torch.cuda.synchronize()
            time.sleep(0.1)  # so that none inherits the heat of another
            start = time.perf_counter()
            logits[name] = forward().cpu()
            samples[name].append(time.perf_counter() - start)
    for name, seconds in samples.items():
        ratio = statistics.median(seconds) / statistics.median(samples["fmhagen"])
        difference = (logits[name] - logits["fmhagen"]).norm() / logits[name].norm()
        times = " ".join(f"{each * 1e3:5.0f}" for each in seconds)
        print(f"{name:<30} {times} ms: {ratio:.2f} of fmhagen's time, and its logits differ by {difference:.1e}")


def _inputs(seq: int) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(1, seq, 8, 128, dtype=torch.bfloat16, device="cuda") for _ in "qkv")


def main() -> None:
    parts = {part.__name__: part for part in (load, host, prefill)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.exit(1, "error: this needs a Hopper GPU, and torch finds none\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
