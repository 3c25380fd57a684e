"""Models that compute with their masks, or with attention of their own. Transformers lets any name the backend."""

import functools
import sys
import warnings
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, PreTrainedModel

# Their layers build on the mask, as a tensor, and then call the backend with the result.
_BUILD_ON_MASKS = ("axk2", "deepseek_v32", "doge", "glm_moe_dsa", "hy_v4", "qwen4_exp_text", "t5gemma2_decoder")


def computes_with_mask(config: Any) -> bool:
    """Such a model gets eager attention's mask. Any other gets a description, and an error if it computes with that."""
    kind = getattr(config, "model_type", None)
    if kind == "beit":
        return bool(config.use_relative_position_bias or config.use_shared_relative_position_bias)
    if kind == "deepseek_v4":
        return any(layer != "sliding_attention" for layer in config.layer_types)
    return kind in _BUILD_ON_MASKS


@functools.cache
def watch_models() -> None:
    """Transformers has no hook for a backend to look at a model, so this wraps the method that accepts its name."""
    accept = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(accept)
    def look_and_accept(model: Any, *arguments: Any, **options: Any) -> Any:
        if (name := accept(model, *arguments, **options)) == "fmhagen":
            _look_at(type(model))
        return name

    PreTrainedModel.get_correct_attn_implementation = look_and_accept


def _look_at(model_class: type) -> None:
    """Only a warning, as this may be one tower of a model whose other layers do call the backend."""
    for table in _names_beside(model_class).values():
        if isinstance(table, dict) and _is_layer(table.get("eager")):
            table.setdefault("fmhagen", functools.partial(_refuse_layer, table["eager"].__name__))
    if has_own_attention(model_class):
        message = f"{model_class.__name__} computes attention itself, so fmhagen does not run in its own layers"
        warnings.warn(message, stacklevel=2)


def has_own_attention(model_class: type) -> bool:
    names = _names_beside(model_class)
    own = [name for name, each in names.items() if _is_layer(each) and each.__module__ == model_class.__module__]
    return any("Attention" in name for name in own) and not any(type(v) is AttentionInterface for v in names.values())


def _names_beside(model_class: type) -> dict[str, Any]:
    return getattr(sys.modules.get(model_class.__module__), "__dict__", {})


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _refuse_layer(name: str, *_: object, **__: object) -> NoReturn:
    """Older models take a layer's class from a table by the name of the implementation."""
    raise ValueError(
        f"{name} computes attention itself, so fmhagen cannot run in it: "
        'use attn_implementation="eager" for this model, or in a dict for this part of it'
    )
