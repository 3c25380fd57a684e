"""Time Transformers' `generate_batch` with fmhagen and with its own sdpa. Run as `python -m tools.time_batching`."""

import argparse
import dataclasses
import time
from typing import Any

import torch
import transformers

import fmhagen

MODELS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 16}
    | {"num_key_value_heads": 8, "head_dim": 128},
    "gemma3_text": {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 24, "num_attention_heads": 4}
    | {"num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512},
}
LENGTHS = range(64, 2049, 64)
NEW_TOKENS = 64
VOCABULARY = 32000


def seconds(model: Any, implementation: str) -> float:
    """Of a second batch on one manager, after the first has captured its CUDA graphs."""
    options: dict[str, Any] = {"num_blocks": 2048}
    if any(field.name == "auto_switch_to_flash" for field in dataclasses.fields(transformers.ContinuousBatchingConfig)):
        options["auto_switch_to_flash"] = False
    elif implementation == "sdpa":
        implementation = "paged|sdpa"
    model.set_attn_implementation(implementation)
    config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1, do_sample=False)
    batching = transformers.ContinuousBatchingConfig(**options, max_requests_per_batch=len(LENGTHS))
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:
        for _ in range(2):
            prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in LENGTHS]
            start = time.perf_counter()
            manager.add_requests(prompts)
            for _ in prompts:
                if (result := manager.get_result(timeout=600)) is None or result.error:
                    raise RuntimeError(f"a request failed under {implementation}: {result and result.error}")
            taken = time.perf_counter() - start
    return taken


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    fmhagen.register_transformers()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Transformers {transformers.__version__}")
    for kind, sizes in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, max_position_embeddings=8192, **sizes)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for implementation in ("fmhagen", "sdpa"):
            print(f"{kind}, {implementation}: {seconds(model, implementation):.3f} s", flush=True)


if __name__ == "__main__":
    main()
