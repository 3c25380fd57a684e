"""Models with attention of their own, which never reach the backend. Transformers lets them name it all the same."""

import functools
import sys
import warnings
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, PreTrainedModel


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
    names = getattr(sys.modules.get(model_class.__module__), "__dict__", {})
    for table in names.values():
        if isinstance(table, dict) and _is_layer(table.get("eager")):
            table.setdefault("fmhagen", functools.partial(_refuse_layer, table["eager"].__name__))
    own = [name for name, each in names.items() if _is_layer(each) and each.__module__ == model_class.__module__]
    if any("Attention" in name for name in own) and not any(type(v) is AttentionInterface for v in names.values()):
        message = f"{model_class.__name__} computes attention itself, so fmhagen does not run in its own layers"
        warnings.warn(message, stacklevel=2)


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _refuse_layer(name: str, *_: object, **__: object) -> NoReturn:
    """Older models take a layer's class from a table by the name of the implementation."""
    raise ValueError(
        f"{name} computes attention itself, so fmhagen cannot run in it: "
        'use attn_implementation="eager" for this model, or in a dict for this part of it'
    )
