"""Small models with weights under which a wrong mask shows."""

import copy
import importlib
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from tools.sweep_transformers.overrides import TEXT_ON_SDPA

MOST_ELEMENTS = 130_000_000

_NOISE = torch.randn(262_139, generator=torch.Generator().manual_seed(0))  # a prime, so that no two rows are alike
_GENERATIVE = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")


def classes_of(model_type: str) -> list[Any]:
    """The class that generates, and the bare model if that is an encoder or nothing generates."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    generative = [name for task in _GENERATIVE for name in _auto(f"FOR_{task}_", model_type)][:1]
    bare = _auto("", model_type) if not generative or _auto("FOR_MASKED_LM_", model_type) else []
    if names := [name for name in (*generative, *bare) if hasattr(transformers, name)]:
        classes = [getattr(transformers, name) for name in names]
        return [each for each in classes if not getattr(each, "is_dummy", False)]  # it needs another package
    module = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    own = [each for each in vars(module).values() if getattr(each, "config_class", None) is config_class]
    return sorted((each for each in own if "forward" in vars(each)), key=lambda each: len(each.__name__))[:1]


def _auto(task: str, model_type: str) -> list[str]:
    names = getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").get(model_type, ())
    return [names] if isinstance(names, str) else list(names[:1])


def build(model_class: Any, config: Any, implementation: str, dtype: torch.dtype = torch.float32) -> Any:
    """The same weights for each implementation. Attention is chosen as `from_pretrained` does it, before any layer."""
    torch.manual_seed(0)
    on_sdpa = implementation == "eager" and config.model_type in TEXT_ON_SDPA
    chosen = {"": "eager", "text_config": "sdpa"} if on_sdpa else implementation
    options = {"attn_implementation": chosen, "experts_implementation": "eager", "dtype": dtype}
    with mock.patch.multiple(torch.Tensor, normal_=_leave_out, uniform_=_leave_out):
        model = model_class._from_config(copy.deepcopy(config), **options).eval()
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.numel() and not parameter.is_meta:
            _draw(name, parameter.data)
    return model


def check_size(model_class: Any, config: Any) -> None:
    try:
        with torch.device("meta"):
            model = build(model_class, config, "eager")
    except RuntimeError:  # it reads a tensor as it is built, so only the limit on memory guards it
        return
    if (elements := sum(each.numel() for each in (*model.parameters(), *model.buffers()))) > MOST_ELEMENTS:
        raise MemoryError(f"the model has {elements:,} weights")


def _leave_out(weights: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    """Drawing each weight would take most of the sweep's time."""
    return weights.fill_(1e-3)


def _draw(name: str, weights: torch.Tensor) -> None:
    """Transformers' own leave attention nearly uniform, and gates and layer scales shut."""
    if weights.squeeze().dim() > 1:
        noise = _NOISE.roll(int(torch.randint(len(_NOISE), ()))) * min(weights[0].numel(), 4096) ** -0.5
        weights.copy_(noise.repeat(weights.numel() // len(noise) + 1)[: weights.numel()].view(weights.shape))
    elif name.endswith("bias"):
        weights.normal_(std=0.1)
    elif weights.abs().max() > 5e-3:  # a gain, whose size is the model's to know
        weights.mul_(torch.rand(weights.shape) / 2 + 0.5)
    else:
        weights.uniform_(0.5, 1)
