"""The time and the peak memory of a Gemma 4-shaped training step, under each attention that can run it."""

import functools
import gc
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, Gemma4TextConfig

import fmhagen
from benchmarks.backward.shelter import described
from benchmarks.pytorch import TOKENS, block_masks
from benchmarks.training import flex

ROUNDS = 3
LOSS_TOKENS = 1024  # at a time: all the logits at once would take more memory than the rest of the step
IMPLEMENTATIONS = ("fmhagen", "flex_attention", "sdpa")
# The layers, and whether each is checkpointed. Six are one period of the model's pattern.
MODELS = {"30 layers, checkpointed": (30, True), "6 layers": (6, False)}


class Trainer:
    """The learning rate is 0, so that every step does all its work and sees the same weights."""

    def __init__(self, layers: int, checkpointed: bool, device: str, blocks: Mapping[int, flex.Options]) -> None:
        fmhagen.register_transformers()
        torch.manual_seed(0)
        config = Gemma4TextConfig(num_hidden_layers=layers, use_cache=False)
        with torch.device(device):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            self.tokens = torch.randint(config.vocab_size, (1, TOKENS + 1))
        if checkpointed:
            self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        for attention in (layer.self_attn for layer in self.model.model.layers):
            # Random weights would give unscaled scores a spread of 16 and more.
            attention.q_norm.weight.data.fill_(attention.head_dim**-0.5)
            attention.register_forward_pre_hook(functools.partial(_with_blocks, blocks), with_kwargs=True)

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)

    @functools.cached_property
    def block_masks(self) -> Any:
        return block_masks(self.model.config.sliding_window, self.tokens[:, :-1])

    def loss(self, implementation: str) -> Tensor:
        self.model.config._attn_implementation = implementation
        masks = self.block_masks if implementation == "flex_attention" else None
        positions = torch.arange(TOKENS, device=self.tokens.device)[None]
        states = self.model.model(self.tokens[:, :-1], attention_mask=masks, position_ids=positions)[0][0]
        parts = zip(states.split(LOSS_TOKENS), self.tokens[0, 1:].split(LOSS_TOKENS), strict=True)
        return torch.stack([checkpoint(self._part_of_loss, *part, use_reentrant=False) for part in parts]).mean()

    def _part_of_loss(self, states: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(self.model.lm_head(states).float(), labels)

    def step(self, implementation: str) -> tuple[float, Tensor]:
        """The loss, and the gradient of the first layer's query weights, which has passed through every layer."""
        try:
            (loss := self.loss(implementation)).backward()
            self.optimizer.step()
            return loss.item(), self.model.model.layers[0].self_attn.q_proj.weight.grad
        finally:
            self.optimizer.zero_grad()


def _with_blocks(blocks: Mapping[int, flex.Options], layer: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Transformers would give every layer the same kernel options. Only flex_attention reads them."""
    return arguments, options | {"kernel_options": blocks.get(layer.head_dim)}


@dataclass
class Figures:
    loss: float
    gradient: Tensor
    seconds: list[float] = field(default_factory=list)
    peak: int = 0


def measure(trainer: Trainer) -> dict[str, Figures]:
    """One step each to warm up, and then rounds in turn."""
    figures = {}
    for name in IMPLEMENTATIONS:
        try:
            loss, gradient = trainer.step(name)
            figures[name] = Figures(loss, gradient.float().cpu())
        except Exception as error:
            print(f"{name} cannot run: {described(error)}", flush=True)
        gc.collect()
    for _ in range(ROUNDS):
        for name, found in figures.items():
            torch.cuda.synchronize()
            time.sleep(0.1)  # so that none inherits the heat of another
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            trainer.step(name)
            torch.cuda.synchronize()
            found.seconds.append(time.perf_counter() - start)
            found.peak = max(found.peak, torch.cuda.max_memory_allocated())
    return figures


def table(device: str, blocks: Mapping[int, flex.Options]) -> Iterator[str]:
    flex.configure()
    yield "| Model | `attn_implementation` | Milliseconds | Times fmhagen's | Peak GB | Loss | Gradient differs by |"
    yield "|---|---|" + "--:|" * 5
    for label, shape in MODELS.items():
        figures = measure(Trainer(*shape, device, blocks))
        gc.collect()
        torch.cuda.empty_cache()
        for name, found in figures.items():
            seconds, ratio, difference = statistics.median(found.seconds), "", ""
            if (ours := figures.get("fmhagen")) and ours is not found:
                ratio = f"{seconds / statistics.median(ours.seconds):.2f}"
                difference = f"{(found.gradient - ours.gradient).norm() / found.gradient.norm():.1e}"
            costs = f"{seconds * 1e3:,.0f} | {ratio} | {found.peak / 1e9:.1f}"
            yield f"| {label} | `{name}` | {costs} | {found.loss:.3f} | {difference} |"


def record() -> None:
    """With a cache, since Transformers otherwise reads the positions, which on meta have no values."""
    model = Trainer(6, False, "meta", {}).model
    model.set_attn_implementation("fmhagen")
    model(torch.zeros(1, TOKENS, dtype=torch.long, device="meta"), use_cache=True).logits.sum().backward()
