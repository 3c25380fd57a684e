"""Which models continuous batching can run. Transformers lets many through that then give wrong tokens."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fmhagen.integrations.transformers.models import computes_with_mask, has_own_attention
from fmhagen.integrations.transformers.visible import Visible

PAGES = "fmhagen_pages"  # an attribute of a cache, and an argument of the model. None where the cache holds latents
NO_MASK = (1, 1, 0, 0)  # Transformers makes no mask if it is given one of four dimensions

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_TOKENS = 16
_ROUNDING = 0.01  # of keys that are computed from the same token and position


class Trial:
    """Stands in for the pages, and runs no kernel."""

    def __init__(self) -> None:
        self.layers: list[int | None] = []
        self.keys: list[Tensor] = []
        self.masks: list[object] = []

    def attend(self, layer: int | None, q: Tensor, k: Tensor, v: Tensor, mask: object) -> Tensor:
        self.layers.append(layer)
        self.keys.append(k)
        self.masks.append(mask)
        return q.new_zeros(*q.shape[:2], v.shape[2])


def admit(model: Any) -> None:
    config = model.config.get_text_config()
    if model.dtype not in (torch.bfloat16, torch.float16):
        refuse(model, f"its cache would be in {model.dtype}", "load the model in bfloat16 or float16")
    if has_own_attention(type(model)) or computes_with_mask(config):
        refuse(model, "it computes attention or a mask itself")
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if unknown := set(kinds or ()) - _LAYER_TYPES:
        refuse(model, f"Transformers has no paged cache for its {min(unknown)} layers")
    # A step holds tokens in any order, so before any attention a key may depend only on its token and position.
    positions = torch.arange(_TOKENS, device=model.device)[None]
    mask = torch.empty(NO_MASK, device=model.device)
    step = _trial(model, positions.flip(1) + 1, position_ids=positions.flip(1), attention_mask=mask)
    if not step.layers or step.layers != list(range(config.num_hidden_layers)):
        refuse(model, "its layers do not each call attention once")
    plain = _trial(model, positions + 1)
    found, wanted = step.keys[0].flip(0).float(), plain.keys[0].float()
    if (found - wanted).norm() > _ROUNDING * wanted.norm():
        refuse(model, "it does not place tokens by position_ids that count from 0")
    for layer, own in enumerate(plain.masks):
        band = (window - 1 if window and (not kinds or kinds[layer] == "sliding_attention") else None, 0)
        if own is not None and not (isinstance(own, Visible) and own.band == band and own.where is None):
            refuse(model, f"the mask of its layer {layer} is not the causal band that its config gives the cache")


@torch.no_grad()
def _trial(model: Any, tokens: Tensor, **arguments: Tensor) -> Trial:
    trial = Trial()
    try:
        model.eval()(input_ids=tokens, use_cache=False, **arguments, **{PAGES: trial})
    except Exception as error:
        if "fmhagen" in str(error):
            raise
        refuse(model, f"it fails on the arguments of a step, with {error!r}")
    return trial


def refuse(model: object, cause: str, remedy: str = "use generate") -> NoReturn:
    raise ValueError(f"fmhagen cannot run {type(model).__name__} in continuous batching, as {cause}: {remedy}")
