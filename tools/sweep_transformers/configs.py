"""A model type's default config, made small by what its keys are usually called."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from tools.sweep_transformers.overrides import OVERRIDES

Values = dict[str, Any]

HEADS = 2
WINDOW = 8  # well under the length of the inputs

_DEPTH = re.compile(r"(num_|n_)(\w+_)?(layers?|blocks)|(\w+_)?depth|(en|de)coder_layers|layers")
_HEADS = re.compile(r"(\w+_)?(num_(attention_)?heads|attention_heads|n_heads?)|num_\w+coder_(attention_)?heads")
_KV_HEADS = re.compile(r"\w*(key_value|kv)_heads")
_WIDTHS = ("embed_dim", "hidden_size", "d_model", "n_embd", "dim", "emb_dim", "hidden_dim")
_SIZE = re.compile(r"\w*(size|dim|d_model|n_embd|channels|width)")
_NO_WIDTH = re.compile(r"\w*(head|vocab|image|patch|window|chunk|lora|rotary|codebook)\w*")
_SOFTCAP = re.compile(r"attn_logit_softcapping|attention_logit_cap")  # the usual 50 would not show
_LIMITS = {
    r"\w*(intermediate|ffn|ff|mlp|expert)_(hidden_)?(size|dim)\w*|d_ff|dff|n_inner|d_inner": 64,
    r"(\w+_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|attn_layer_offset|expert_layer_offset": 1,
    r"attn_layer_period|expert_layer_period": 2,
    r"sliding_window(_size)?|local_attention|attention_chunk_size": WINDOW,
    r"num_kv_shared_layers": 0,
    r"canvas_length": 8,
    r"mm_tokens_per_image": 4,
    r"max_source_positions|max_length": 48,
    r"hidden_size_per_layer_input": 16,
    r"num_queries": 16,
    r"mamba_chunk_size|mamba_d_state|ssm_state_size": 16,
}
_VOCABULARY = 512
_MISSING = {
    "pad_token_id": 0,
    "decoder_start_token_id": 0,
    "n_shared_experts": 1,
    "prediction_length": 8,
    "vocabulary_map": {"<image>": 3},
}


def candidates(default: Values) -> Iterator[Values]:
    """From the smallest to the default itself, as a model may tie its sizes in ways that a name does not show."""
    yield _made_small(default)
    for head_dim in (None, 64, 128):
        yield _made_small(_filled(default), head_dim=head_dim)
    yield _made_small(default, shallow=False)
    yield _made_small(default, narrow=False)
    yield default


def sections(values: Values) -> Iterator[Values]:
    yield values
    for value in values.values():
        if isinstance(value, dict):
            yield from sections(value)


def _made_small(default: Values, narrow: bool = True, shallow: bool = True, head_dim: int | None = None) -> Values:
    values = copy.deepcopy(default)
    widths: dict[int, int] = {}
    for section in sections(values):
        _cap(section)
        if shallow:
            _drop_layers(section)
        if narrow and shallow:
            _drop_patches(section)
        if narrow:
            widths = _drop_heads(section, head_dim) | widths
    for section in sections(values):
        _follow(section, widths)
    for section in sections(values):
        _tie(section)
        section |= copy.deepcopy(OVERRIDES.get(section.get("model_type", ""), {}))
    return values


def _filled(default: Values) -> Values:
    """Some defaults leave out a size that the model needs."""
    values = copy.deepcopy(default)
    for section in sections(values):
        for pattern, limit in (*_LIMITS.items(), (_KV_HEADS.pattern, 1), ("head_dim", 64), ("vocab_size", _VOCABULARY)):
            section |= {key: limit for key, each in section.items() if each is None and re.fullmatch(pattern, str(key))}
        section |= {key: value for key, value in _MISSING.items() if section.get(key, 0) is None}
    return values


def _numbers(section: Values, pattern: str | re.Pattern[str]) -> dict[str, int]:
    return {key: value for key, value in section.items() if type(value) is int and re.fullmatch(pattern, str(key))}


def _cap(section: Values) -> None:
    for pattern, limit in _LIMITS.items():
        section |= {key: min(value, limit) for key, value in _numbers(section, pattern).items()}
        for key, each in section.items():
            if _are_integers(each) and re.fullmatch(pattern, str(key)):
                section[key] = [min(value, limit) for value in each]
    for key, value in _numbers(section, r"\w*vocab_size\w*").items():
        section[key] = _VOCABULARY if value > 16 * _VOCABULARY else value
    for key, value in _numbers(section, r"\w*token_(id|index)").items():
        section[key] = _VOCABULARY - 1 - value % 251 if value > 16 * _VOCABULARY else value
    if _are_integers(section.get("conv_dim")):
        section["conv_dim"] = [32] * len(section["conv_dim"])
    section |= {key: 2.0 for key, cap in section.items() if cap and re.fullmatch(_SOFTCAP, str(key))}
    if isinstance(section.get("eos_token_id"), list | tuple):
        section["eos_token_id"] = 2


def _drop_patches(section: Values) -> None:
    sizes = _numbers(section, "image_size|patch_size")
    if len(sizes) == 2 and "depths" not in section:
        section["image_size"] = min(sizes["image_size"], 4 * sizes["patch_size"])


def _drop_layers(section: Values) -> None:
    """The first layer of each kind stays, and the last layer."""
    for key, depth in _numbers(section, _DEPTH).items():
        if depth <= 2:
            continue
        lists = {name: each for name, each in section.items() if isinstance(each, list | tuple) and len(each) == depth}
        kinds = [each for each in lists.values() if len(set(map(str, each))) <= 4]
        kept = sorted({0, depth - 1, *(each.index(kind) for each in kinds for kind in each)})
        section |= {name: [each[index] for index in kept] for name, each in lists.items()} | {key: len(kept)}
        if isinstance(overrides := section.get("per_layer_config"), dict):
            section["per_layer_config"] = {kept.index(int(i)): own for i, own in overrides.items() if int(i) in kept}
        for name, each in section.items():
            if re.search(r"indices|indexes|_layers?(_ids|_idx)?$", name) and name not in lists and _are_integers(each):
                section[name] = [min(index, len(kept) - 1) for index in each]
        if section.get("out_indices"):
            section |= {"out_indices": sorted(set(section["out_indices"])), "out_features": None, "stage_names": None}


def _are_integers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(type(each) is int for each in value)


def _drop_heads(section: Values, head_dim: int | None) -> dict[int, int]:
    """Head dims stay as they are, unless one is given. Returns the new width for the old."""
    counts = {key: count for key, count in _numbers(section, _HEADS).items() if count}
    heads = section.get("num_attention_heads") or next(iter(counts.values()), 0)
    section |= dict.fromkeys(counts, HEADS)
    section |= {key: HEADS if count == heads else 1 for key, count in _numbers(section, _KV_HEADS).items()}
    section |= {key: head_dim for key in _numbers(section, "head_dim") if head_dim}
    widths = [section[key] for key in _WIDTHS if type(section.get(key)) is int]
    if type(heads) is not int or not heads:
        return {}
    return {width: HEADS * (head_dim or (width // heads if width % heads == 0 else 64)) for width in widths}


def _follow(section: Values, widths: dict[int, int]) -> None:
    """A size that equalled a width, such as a projection's, still does."""
    for key, value in _numbers(section, _SIZE).items():
        if not _NO_WIDTH.fullmatch(key):
            section[key] = widths.get(value, value)


def _tie(section: Values) -> None:
    """Sizes that follow from others, though they are no copy of one."""
    if len(mamba := _numbers(section, "hidden_size|mamba_expand|mamba_d_head|mamba_n_heads")) == 4:
        inner = section.get("mamba_d_ssm") or mamba["hidden_size"] * mamba["mamba_expand"]
        section["mamba_n_heads"] = inner // mamba["mamba_d_head"]
    text, vision = section.get("text_config"), section.get("vision_config")
    if isinstance(text, dict) and isinstance(vision, dict) and "hidden_size" in text:
        output = "hidden_size" if {"embed_dim", "hidden_size"} <= vision.keys() else "out_hidden_size"
        if output in vision:
            vision[output] = text["hidden_size"]
