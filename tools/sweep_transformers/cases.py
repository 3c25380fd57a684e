"""Calls to try on a model, made from the names in its signature. Those that eager attention fails are dropped."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tools.sweep_transformers.configs import sections
from tools.sweep_transformers.overrides import NO_RIGHT_PADDING

BATCH, LENGTH, PADDING = 2, 24, 5
OTHER_LENGTH = 14  # of a decoder's tokens, or of what a decoder attends to

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    arguments: Arguments
    generates: bool = False

    def run(self, model: Any, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """The results, without those at padded positions."""
        torch.manual_seed(0)
        arguments = {name: _copy(value, dtype) for name, value in self.arguments.items()}
        if self.generates:
            options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "disable_compile": True}
            return list(model.generate(**arguments, **options, output_logits=True, return_dict_in_generate=True).logits)
        output = model(**arguments)
        if isinstance(output, Mapping) and "logits" in output:  # an encoder's states may be shorter than its mask
            output = {name: value for name, value in output.items() if name != "encoder_last_hidden_state"}
        values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
        results = [each for each in values if isinstance(each, Tensor) and each.is_floating_point()]
        masks = [value for name, value in self.arguments.items() if name.endswith("attention_mask")]
        masks += [torch.nn.functional.pad(mask, (0, 1), value=1) for mask in masks]  # a model may append a class token
        if (shortened := getattr(output, "attention_mask", None)) is not None:
            masks.append(shortened)
        for mask in masks:
            results = [each[mask.bool()] if each.shape[:2] == mask.shape else each for each in results]
        return results


def cases_of(model: Any) -> Iterator[Case]:
    torch.manual_seed(0)
    takes = inspect.signature(model.forward).parameters
    decoder = {"decoder_input_ids": _tokens(OTHER_LENGTH)} if "decoder_input_ids" in takes else {}
    text = {"input_ids": _tokens(LENGTH)} if "input_ids" in takes else {}
    if text and not model.can_generate():  # a pooler may look for the last token, which must not be in the padding
        text["input_ids"][:, -PADDING - 1] = _last_token(model)
    sources = {"text": text} if text else {}
    for name, media in _media(model, takes):
        with contextlib.suppress(Exception):
            sources[name] = media | (_with_placeholders(model, text["input_ids"], media, takes) if text else {})
    for name in {"encoder_hidden_states", "cross_attention_states"} & takes.keys():
        sources["cross"] = text | {name: torch.randn(BATCH, OTHER_LENGTH, _setting(model, "hidden_size", default=1))}
    either_side = model.config.model_type not in NO_RIGHT_PADDING
    for name, source in sources.items():
        source |= _required(model, takes, source)
        # A model that pools its first token would read its result in the left padding.
        side = "left" if text and model.can_generate() else "right"
        sides = ("left", "right") if name in ("text", "cross") and either_side else (side,)
        padded = {side: source | _padding(source, side) for side in sides if "attention_mask" in takes}
        yield Case(name, source | decoder)
        for side, arguments in padded.items():
            yield Case(f"{name}, {side}-padded", arguments | decoder | _canvas_mask(model, arguments))
        if model.can_generate() and name != "cross":
            prompts = next(iter(padded.values()), source)
            yield Case(f"{name}, padded, generate, static cache", prompts | {"cache_implementation": "static"}, True)
            yield Case(f"{name}, padded, generate", prompts, generates=True)
            if name == "text":
                yield Case(f"{name}, generate", source, generates=True)


def _required(model: Any, takes: Mapping[str, Any], source: Arguments) -> Arguments:
    """Arguments that models of documents, and those with a Q-Former, cannot do without."""
    if "input_ids" not in source:
        return {}
    corners = torch.randint(8, (*source["input_ids"].shape, 2))
    width = 8 if "dim_bbox" in model.config else 4
    boxes = torch.cat([corners, corners + 2] * (width // 4), dim=-1)
    known = {"bbox": boxes.float() if width == 8 else boxes, "qformer_input_ids": _tokens(OTHER_LENGTH)}
    return {name: value for name, value in known.items() if name in takes}


def _copy(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype if value.is_floating_point() else value.dtype, copy=True) if torch.is_tensor(value) else value


def _tokens(length: int) -> Tensor:
    return torch.randint(12, 20, (BATCH, length))  # lower ones may mean padding


def _last_token(model: Any) -> int:
    end = _setting(model, "eos_token_id", default=2, within="text")
    return end if 20 < end < _setting(model, "vocab_size", default=0, within="text") else 20


def _padding(source: Arguments, side: str) -> Arguments:
    first = source.get("input_ids", next(iter(source.values())))
    length = first.shape[-1 if "input_values" in source and first.shape[1] == 1 else 1]
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, : length * PADDING // LENGTH if "input_ids" not in source else PADDING] = 0
    masks = {"attention_mask": mask if side == "left" else mask.flip(1)}
    if "encoder_hidden_states" in source:
        masks["encoder_attention_mask"] = masks["attention_mask"][:, -OTHER_LENGTH:]
    return masks


def _canvas_mask(model: Any, arguments: Arguments) -> Arguments:
    """A decoder that writes on a canvas has the prompt among its own keys, and must be told of the padding too."""
    if not hasattr(model.config, "canvas_length"):
        return {}
    return {"decoder_attention_mask": torch.nn.functional.pad(arguments["attention_mask"], (0, OTHER_LENGTH), value=1)}


def _setting(model: Any, *names: str, default: int, within: str = "") -> int:
    values = model.config.to_dict()
    parts = [part for key, part in values.items() if within and within in key and isinstance(part, dict)]
    for section in (section for part in (*parts, values) for section in sections(part)):
        for name in names:
            if value := section.get(name):
                return int(value[-1] if isinstance(value, list | tuple) else value)
    return default


def _media(model: Any, takes: Mapping[str, Any]) -> Iterator[tuple[str, Arguments]]:
    def vision(*names: str, default: int) -> int:
        return _setting(model, *names, default=default, within="vision")

    channels, side = vision("num_channels", "in_channels", default=3), min(vision("image_size", default=64), 384)
    for name in {"image_grid_thw", "grid_thw"} & takes.keys():
        patch = channels * vision("temporal_patch_size", default=1) * vision("patch_size", default=14) ** 2
        grid = torch.tensor([[1, 4, 4]] * BATCH)
        pixels = "pixel_values" if "pixel_values" in takes else "hidden_states"
        yield "patches", {pixels: torch.randn(BATCH * 16, patch), name: grid}
    if {"pixel_position_ids", "spatial_shapes"} & takes.keys():
        yield "padded patches", _padded_patches(channels * vision("patch_size", default=16) ** 2, takes)
    if "pixel_values" in takes and "image_grid_thw" not in takes:
        yield "image", {"pixel_values": torch.randn(BATCH, channels, side, side)}
    for name in {"pixel_values", "pixel_values_videos"} & takes.keys() if "input_ids" not in takes else ():
        if frames := vision("num_frames", "frames_per_clip", default=0):
            yield "video", {name: torch.randn(BATCH, min(frames, 8), channels, side, side)}
    if "input_values" in takes:
        yield "sound", {"input_values": torch.randn(BATCH, 8000)}
        if bins := _setting(model, "num_mel_bins", default=0):
            yield "frames", {"input_values": torch.randn(BATCH, _setting(model, "max_length", default=96), bins)}
        yield "sound in channels", {"input_values": torch.randn(BATCH, 1, 8000)}
    if "input_features" in takes:
        names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size", "input_dim")
        bins = _setting(model, *names, default=80, within="audio")
        frames = 2 * _setting(model, "max_source_positions", default=48, within="audio")
        yield "spectrum", {"input_features": torch.randn(BATCH, 96, bins)}
        spectrum = torch.randn(BATCH, bins, min(frames, 3000))
        lengths = {"input_features_mask": torch.ones_like(spectrum[:, 0]).long()} if "input_ids" not in takes else {}
        yield "spectrum, bins first", {"input_features": spectrum} | {n: lengths[n] for n in lengths if n in takes}
    if "past_values" in takes:
        steps = _setting(model, "context_length", default=64)
        yield "series", {"past_values": torch.randn(BATCH, min(steps, 512))}
        yield "series in channels", {"past_values": torch.randn(BATCH, min(steps, 512), 1)}
    if "inputs_embeds" in takes and not {"input_ids", "pixel_values", "input_features"} & takes.keys():
        yield "embeddings", {"inputs_embeds": torch.randn(BATCH, LENGTH, _setting(model, "hidden_size", default=1))}


def _padded_patches(patch: int, takes: Mapping[str, Any]) -> Arguments:
    """An image of 6 x 6 patches, and one of 3 x 6 that is padded to as many."""
    present = torch.arange(36) < torch.tensor([[36], [18]])
    positions = torch.cartesian_prod(torch.arange(6), torch.arange(6)).flip(1)
    known = {
        "pixel_values": torch.rand(BATCH, 36, patch),
        "pixel_position_ids": torch.where(present[..., None], positions, -1),
        "pixel_attention_mask": present.long(),
        "spatial_shapes": torch.tensor([[6, 6], [3, 6]]),
    }
    return {name: value for name, value in known.items() if name in takes}


def _with_placeholders(model: Any, tokens: Tensor, media: Arguments, takes: Mapping[str, Any]) -> Arguments:
    """Text, with a placeholder for each of an image's tokens if the model has them."""
    placeholder = getattr(model.config, "image_token_id", None)
    if placeholder is None or "pixel_values" not in media:
        return {"input_ids": tokens}
    features = getattr(model, "get_image_features", None) or model.base_model.get_image_features
    elements = sum(each.numel() for each in features(**media, return_dict=True).pooler_output)
    image = torch.full((BATCH, elements // BATCH // model.get_input_embeddings().embedding_dim), placeholder)
    tokens = torch.cat([tokens[:, : LENGTH // 2], image, tokens[:, LENGTH // 2 :]], dim=1)
    kinds = {"token_type_ids", "mm_token_type_ids"} & takes.keys()
    return {"input_ids": tokens} | dict.fromkeys(kinds, (tokens == placeholder).long())
