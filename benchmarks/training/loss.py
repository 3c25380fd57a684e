"""Small models learn the same sequences under fmhagen and under eager attention."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fmhagen

STEPS, SEQUENCES, LONGEST = 50, 8, 384
LEARNING_RATE = 5e-4
VOCABULARY, IGNORED = 32, -100
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,  # with the usual 0.02, attention is nearly uniform
    "pad_token_id": 0,
    "eos_token_id": None,
    "use_cache": False,
}
HYBRID = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama (128)": ("llama", {"head_dim": 128}),
    # Every token goes to every expert, as a rounding that changed the routing would drown the comparison.
    "gpt-oss (64; window, sinks)": (
        "gpt_oss",
        HYBRID | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "Gemma 4 (256 with a window, and 512)": (
        "gemma4_text",
        HYBRID | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16},
    ),
}

Batch = dict[str, Tensor]
Layout = Callable[[Sequence[Tensor]], Batch]


def right_padded(sequences: Sequence[Tensor]) -> Batch:
    return _padded(sequences, "right")


def left_padded(sequences: Sequence[Tensor]) -> Batch:
    return _padded(sequences, "left")


def packed(sequences: Sequence[Tensor]) -> Batch:
    """As `DataCollatorWithFlattening` makes it."""
    return {name: torch.cat(each)[None] for name, each in _columns(sequences).items()}


def _padded(sequences: Sequence[Tensor], side: str) -> Batch:
    columns = _columns(sequences) | {"attention_mask": [torch.ones_like(each) for each in sequences]}
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad(each, True, IGNORED if name == "labels" else 0, side) for name, each in columns.items()}


def _columns(sequences: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """Nothing predicts a sequence's first token, so every layout has the same loss."""
    return {
        "input_ids": list(sequences),
        "position_ids": [torch.arange(len(each)) for each in sequences],
        "labels": [torch.cat([torch.tensor([IGNORED]), each[1:]]) for each in sequences],
    }


LAYOUTS = {"Right-padded": right_padded, "Left-padded": left_padded, "Packed": packed}


def data(steps: int) -> list[list[Tensor]]:
    """Each sequence has four tokens of its own, which only attention can find out."""
    generator = torch.Generator().manual_seed(0)

    def sequence(length: int) -> Tensor:
        own = torch.randint(1, VOCABULARY, (4,), generator=generator)
        return own[torch.randint(4, (length,), generator=generator)]

    lengths = torch.randint(LONGEST // 8, LONGEST + 1, (steps, SEQUENCES), generator=generator)
    return [[sequence(length) for length in batch] for batch in lengths.tolist()]


def model_of(name: str) -> Any:
    """In fp32, on the CPU."""
    fmhagen.register_transformers()
    torch.manual_seed(0)
    kind, values = MODELS[name]
    options = {"experts_implementation": "eager"} if kind == "gpt_oss" else {}
    config = transformers.AutoConfig.for_model(kind, **SMALL | values)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", **options).train()
    for key, parameter in model.named_parameters():
        if key.endswith("sinks"):
            parameter.data.uniform_(0, 4)
        if key.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores: its trained norms are small
            parameter.data.fill_(len(parameter) ** -0.5)
    return model


class Run(NamedTuple):
    losses: Tensor
    first_gradient: Tensor  # of all weights

    def gap(self, other: "Run") -> float:
        return float((self.losses - other.losses).abs().max())

    def gradient_error(self, exact: "Run") -> float:
        return float((self.first_gradient - exact.first_gradient).norm() / exact.first_gradient.norm())


def train(model: Any, implementation: str, batches: Sequence[Batch], autocast: bool = True) -> Run:
    model = copy.deepcopy(model)
    model.set_attn_implementation(implementation)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    losses, first = [], None
    for batch in batches:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss
        loss.backward()
        if first is None:
            first = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    assert first is not None
    return Run(torch.stack(losses), first)


def table(device: str, steps: int = STEPS) -> Iterator[str]:
    """Eager attention gets right-padded batches throughout, since not every model's mask knows of packing."""
    sequences = data(steps)
    batches = {name: [layout(each) for each in sequences] for name, layout in LAYOUTS.items()}
    yield f"| Model | Eager's loss | {' | '.join(LAYOUTS)} | Eager in fp32 | First gradient, times 1,000 |"
    yield "|---|---|" + "--:|" * (len(LAYOUTS) + 2)
    for name in MODELS:
        model = model_of(name).to(device)
        eager, exact = (train(model, "eager", batches["Right-padded"], autocast) for autocast in (True, False))
        ours = [train(model, "fmhagen", each) for each in batches.values()]
        gaps = " | ".join(f"{run.gap(eager):.4f}" for run in (*ours, exact))
        worst = torch.tensor([run.gradient_error(exact) for run in ours]).max()
        errors = f"{worst * 1e3:.1f} / {eager.gradient_error(exact) * 1e3:.1f}"
        yield f"| {name} | {eager.losses[0]:.2f} to {eager.losses[-1]:.2f} | {gaps} | {errors} |"


def record() -> None:
    """Every layout takes the kernels of a ragged batch."""
    batch = {name: tensor.to("meta") for name, tensor in right_padded(data(1)[0]).items()}
    for name in MODELS:
        model = model_of(name).to("meta", torch.bfloat16)
        model.set_attn_implementation("fmhagen")
        for layer in model.model.layers:
            layer.mlp.forward = _without_experts(layer.mlp)
        model(**batch).loss.backward()


def _without_experts(mlp: Any) -> Callable[[Tensor], Any]:
    """A router reads values, which meta tensors lack."""
    return (lambda states: (states, None)) if hasattr(mlp, "router") else mlp.forward
