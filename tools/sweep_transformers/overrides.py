"""What single model types need: more for a small config, where no rule finds its sizes, or another comparison."""

from typing import Any

_HYBRID = ["linear_attention", "full_attention"]
_ZAMBA = {"hidden_size": 64, "attention_hidden_size": 128, "attention_head_dim": 64, "num_hidden_layers": 3}
_SHARED = {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}

OVERRIDES: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision", "hidden_size": 64, "num_hidden_layers": 1}},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "emu3_vqgan": {"base_channels": 32, "hidden_size": 128},
    "florence_vision": {"depths": [1] * 4, "embed_dim": [32] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [16] * 4}},
    "janus_vqgan": {"base_channels": 32, "projection_dim": 256, "image_token_embed_dim": 256},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"hidden_size": 64, "n_groups": 1},
    "mimi": {"num_filters": 8, "upsample_groups": 128},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "musicgen_decoder": {"num_codebooks": 1, "pad_token_id": 0, "bos_token_id": 0},
    "musicgen_melody_decoder": {"num_codebooks": 1, "pad_token_id": 0, "bos_token_id": 0},
    "nemotron_h": {"n_groups": 1},
    "owlv2_text_model": {"max_position_embeddings": 32},
    "owlvit_text_model": {"max_position_embeddings": 32},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "rwkv": {"hidden_size": 64, "attention_hidden_size": 64},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_encoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "videomae": {"num_frames": 4},
    "vivit": {"num_frames": 4, "image_size": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | _SHARED,
    "zamba2": _ZAMBA | _SHARED | {"hybrid_layer_ids": [1, 2], "mamba_headdim": 16, "chunk_size": 16},
}

# These pass their text tower a boolean 4D mask, which eager attention adds to the logits. The reference is `sdpa`.
TEXT_ON_SDPA = ("grounding-dino", "mm-grounding-dino")
# Its indexer is documented to need left padding. With any other, tokens attend to the padding.
NO_RIGHT_PADDING = ("kolibri1_1",)
