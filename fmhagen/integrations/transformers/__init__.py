"""`attn_implementation="fmhagen"` for Hugging Face Transformers."""


def register_transformers() -> None:
    """Let the models of Hugging Face Transformers take `attn_implementation="fmhagen"`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from fmhagen.integrations.transformers.backend import attend
        from fmhagen.integrations.transformers.batching import join_batching
        from fmhagen.integrations.transformers.masks import describe_mask
        from fmhagen.integrations.transformers.models import watch_models
    except ImportError as error:
        raise ImportError(f"this needs Transformers: pip install 'transformers>=5.17,<5.28' ({error})") from error
    AttentionInterface.register("fmhagen", attend)
    AttentionMaskInterface.register("fmhagen", describe_mask)
    watch_models()
    join_batching()
