"""Calls of `attention` that a release's bundle must go on serving. As a script, it writes their specs into a folder.

The release itself runs this file, so it may use only what `fmhagen.__all__` has always had.
"""

import sys
from pathlib import Path
from typing import Any

import torch

import fmhagen


def calls(device: str) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """For each: the arguments that a loaded kernel takes too, and those that only `attention` does."""

    def operands(q: tuple[int, ...], kv: tuple[int, ...]) -> dict[str, torch.Tensor]:
        shapes = {"q": q, "k": kv, "v": kv}
        return {name: torch.randn(shape, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()}

    def integers(**values: object) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(value, dtype=torch.int32, device=device) for name, value in values.items()}

    per_head = torch.rand(8, device=device)
    ragged = integers(cu_seqlens_q=[0, 70, 300], cu_seqlens_k=[0, 200, 500])
    pages = integers(seqlens_k=[60, 33], page_table=[[7, 0, 2, 4], [1, 3, 5, 6]])
    latent = operands((2, 1, 16, 576), (2, 900, 1, 576))
    return {
        "causal": (operands((2, 300, 8, 128), (2, 300, 2, 128)) | {"return_lse": True}, {"causal": True}),
        "window": (operands((2, 300, 8, 64), (2, 400, 8, 64)) | {"sinks": per_head}, {"window": 100, "softcap": 30.0}),
        "score": (
            operands((1, 300, 8, 256), (1, 300, 4, 256)) | {"parameters": {"slope": per_head}},
            {"score": "score - slope * abs(q_pos - k_pos)"},
        ),
        "ragged": (operands((300, 8, 128), (500, 2, 128)) | ragged, {"causal": True}),
        "paged": (operands((2, 1, 8, 128), (8, 16, 2, 128)) | pages, {}),
        "latent": (latent | {"v": latent["k"][..., :512], "num_splits": 3}, {}),
    }


if __name__ == "__main__":
    for name, (arguments, options) in calls("cpu").items():
        Path(sys.argv[1], f"call_{name}.yaml").write_text(fmhagen.spec_for(**arguments, **options, arch="sm_90a"))
