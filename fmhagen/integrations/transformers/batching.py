"""Continuous batching. Transformers takes only its own backends there, and has no hook, so this wraps its methods."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache, continuous_api, initialization, input_outputs

from fmhagen.api.functional import attention
from fmhagen.integrations.transformers.admission import NO_MASK, PAGES, Trial, admit, refuse
from fmhagen.integrations.transformers.pages import Pages, Request

# Transformers' default. Given only num_blocks, 5.17 fills the GPU with a million, and loops over them in every step.
_STEP_TOKENS = 8192
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@functools.cache
def join_batching() -> None:
    steps = input_outputs.ContinuousBatchingIOs
    _wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_backend)
    _wrap(continuous_api, "resolve_continuous_batching_config", _resolve_config)
    _wrap(continuous_api.ContinuousBatchProcessor, "__init__", _make_pages)
    _wrap(continuous_api.ContinuousBatchProcessor, "reset", _reset)
    _wrap(steps, "prepare_batch_tensors", _prepare_step)
    _wrap(steps, "get_model_kwargs", _model_arguments)
    _wrap(steps, "_get_graph_key", _graph_key)
    if hasattr(cache, "is_flash_attention_requested"):  # up to 5.26, any other backend has memory set aside for masks
        _wrap(cache, "is_flash_attention_requested", lambda is_flash, config: _is_ours(config) or is_flash(config))


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *given, **named: wrapper(original, *given, **named)))


def _is_ours(config: Any) -> bool:
    return bool(config.get_text_config()._attn_implementation == "fmhagen")


def _keep_backend(switch: Callable[..., None], manager: Any, model: Any, *given: Any, **named: Any) -> None:
    ours, kept = _is_ours(model.config), getattr(manager, "batch_processor", None)
    if kept is not None and ours != hasattr(kept.cache, PAGES):
        cause = "attn_implementation has changed since its persistent manager was made"
        refuse(model, cause, "call destroy_cached_continuous_batching_manager()")
    if not ours:
        switch(manager, model, *given, **named)
    elif kept is None:
        admit(model)


def _resolve_config(resolve: Callable[..., Any], config: Any, cb_config: Any, *given: Any, **named: Any) -> Any:
    """CUDA graphs and asynchronous steps are on by default, as for any backend that needs no mask."""
    if not _is_ours(config):
        return resolve(config, cb_config, *given, **named)
    asked = copy.copy(cb_config)
    asked.max_blocks_per_request = 0  # the width of FlashAttention's table. Ours grows
    if asked.num_blocks is not None and asked.max_batch_tokens is None:
        asked.max_batch_tokens = _STEP_TOKENS
    resolved = resolve(config, asked, *given, **named)
    if asked.use_cuda_graph is None and not any(resolved.cuda_graph_booleans) and not _reads_routing(config):
        resolved.use_cuda_graph = None
        initialization.decide_use_cuda_graphs(resolved, is_attn_mask_needed=False, cuda_graph_requested=False)
    resolved.use_async_batching = asked.use_async_batching
    initialization.decide_use_async_batching(resolved, is_attn_mask_needed=False)
    return resolved


def _reads_routing(config: Any) -> bool:
    """Eager experts ask the GPU which tokens they got, which no CUDA graph can hold."""
    config = config.get_text_config()
    return config._experts_implementation == "eager" and any(getattr(config, name, None) for name in _EXPERT_COUNTS)


def _make_pages(make: Callable[..., None], processor: Any, *given: Any, **named: Any) -> None:
    make(processor, *given, **named)
    if _is_ours(processor.config):
        steps, allocators = processor.inputs_and_outputs, getattr(processor.cache, "cache_allocators", {})
        latents = any(hasattr(each, "kv_lora_rank") for each in allocators.values())
        most = processor.cb_config.max_requests_per_batch
        setattr(processor.cache, PAGES, None if latents else Pages(processor.cache, most, steps.compute_stream))
        _settle(processor)


def _reset(reset: Callable[..., None], processor: Any) -> None:
    reset(processor)
    if hasattr(processor.cache, PAGES):
        _settle(processor)


def _settle(processor: Any) -> None:
    """5.17 clears a step's inputs on the default stream. On a busy GPU that would end after the first are uploaded."""
    if (device := torch.device(processor.model_device)).type == "cuda":
        torch.cuda.synchronize(device)


def _prepare_step(prepare: Callable[..., None], steps: Any, *given: Any, **named: Any) -> None:
    if (pages := getattr(steps.cache, PAGES, None)) is None:
        return prepare(steps, *given, **named)
    prepare(**inspect.signature(prepare).bind(steps, *given, **named).arguments | {"max_kv_read": 0})
    requests = ((each.state, each.query_length) for each in steps.requests_in_batch)
    pages.prepare([Request(state.request_id, state.position_offset - new, new) for state, new in requests])


def _model_arguments(arguments_of: Callable[..., Any], steps: Any, *given: Any, **named: Any) -> Any:
    arguments = arguments_of(steps, *given, **named)
    if hasattr(steps.cache, PAGES):
        pages = getattr(steps.cache, PAGES)
        arguments |= {PAGES: pages, "attention_mask": torch.empty(NO_MASK, device=steps.device)}
        if pages is not None:
            del arguments["cache"]  # from 5.24 on, a layer would copy its keys out of it
    return arguments


def _graph_key(key_of: Callable[..., Any], steps: Any) -> Any:
    """No length of a sequence is part of a graph. From 5.27 on, a step of decodes may have its own compiled code."""
    if (pages := getattr(steps.cache, PAGES, None)) is None:
        return key_of(steps)
    return (steps.num_q_tokens, getattr(steps, "max_length_q", 0) == 1, *pages.graph_key)


def is_step(mask: object, others: dict[str, Any]) -> bool:
    return PAGES in others or "write_index" in others or (isinstance(mask, Tensor) and mask.shape == NO_MASK)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, others: dict[str, Any], **options: Any) -> Tensor:
    if PAGES not in others:
        refuse(module, "the model does not pass it the step's arguments")
    for name in ("position_bias", "indices"):
        if others[name] is not None:
            refuse(module, f"it has {name}")
    if not getattr(module, "is_causal", True):
        refuse(module, "it is not causal")
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    pages, index, window = others[PAGES], getattr(module, "layer_idx", None), others.get("sliding_window")
    try:
        if isinstance(pages, Trial):
            out = pages.attend(index, q, k, v, others["attention_mask"])
        elif pages is None:  # the layer has expanded its keys and values from the cache's latents
            ragged = {"cu_seqlens_q": others["cu_seq_lens_q"], "cu_seqlens_k": others["cu_seq_lens_k"]}
            out = attention(q, k, v, causal=True, window=window, **ragged, **options)
        else:
            layer = pages.layer_for(index, k, v, window)
            out = pages.attend(layer, q, k, v, others["cu_seq_lens_q"], others["write_index"], **options)
    except ValueError as error:
        refuse(module, str(error))
    return out[None]


attend: Callable[..., Tensor] = torch.compiler.disable(_attend)  # a graph would copy the cache to write to it
