"""An `attn_mask` broadcasts as in torch, to (batch, heads, seq_q, keys). The kernel sees it with four dimensions."""

from torch import Tensor

from fmhagen.runtime.call.layout import Layout
from fmhagen.runtime.interface import Sizes

KEY = "attn_mask"
DIMS = ("mask_batch", "mask_heads", "mask_rows")  # as the kernel sees them: each is 1, or as in q


def scores_shape(sizes: Sizes) -> tuple[int, int, int, int]:
    keys = sizes["max_pages"] * sizes["page_size"] if "pages" in sizes else sizes["seq_k"]
    return sizes["batch"], sizes["heads_q"], sizes["seq_q"], keys


def layout_of(mask: Tensor, sizes: Sizes) -> Layout | None:
    """None if it does not broadcast. Of the first three dimensions, one that only repeats values has an extent of 1."""
    full, missing = scores_shape(sizes), 4 - mask.dim()
    shape, strides = (1,) * missing + tuple(mask.shape), (0,) * missing + mask.stride()
    if missing < 0 or not all(size == 1 or size == whole for size, whole in zip(shape, full, strict=True)):
        return None
    leading = [size if stride else min(size, 1) for size, stride in zip(shape[:3], strides, strict=False)]
    return Layout((*leading, full[3]), (*strides[:3], strides[3] if shape[3] > 1 else int(full[3] == 1)))


def sizes_of(layout: Layout) -> dict[str, int]:
    return dict(zip(DIMS, layout.shape, strict=False), positions=layout.shape[3])


def is_causal_bias(mask: object) -> bool:
    """torch.nn.attention.bias.CausalBias only stands for a mask: its memory holds anything."""
    return type(mask).__name__ == "CausalBias"


def summed(gradient: Tensor, mask: Tensor) -> Tensor:
    """The mask's gradient, from that of every score."""
    return gradient.sum_to_size((1,) * (4 - mask.dim()) + tuple(mask.shape)).view(mask.shape)
