"""FlashAttention-4's causal forward for sm_100a, compiled from its installed package with no GPU."""

import os
from pathlib import Path


def export(head_dim: int, dtype: str, workdir: Path) -> str:
    """Write peer.o and peer.cubin into `workdir`, and return the PTX. Call this before the DSL is imported."""
    os.environ.update(FLASH_ATTENTION_ARCH="sm_100a", FLASH_ATTENTION_NUM_SMS="132")
    os.environ.update(CUTE_DSL_ARCH="sm_100a", CUTE_DSL_KEEP="ptx,cubin", CUTE_DSL_DUMP_DIR=str(workdir))
    import torch
    from flash_attn.cute.interface import _flash_attn_fwd as forward
    from torch._subclasses.fake_tensor import FakeTensorMode

    forward.compile_cache = {}
    with FakeTensorMode():
        q = torch.empty(2, 8192, 16, head_dim, dtype=getattr(torch, dtype), device="cuda")
        forward(q, q, q, causal=True, return_lse=True)
    (compiled,) = forward.compile_cache.values()
    compiled.export_to_c(str(workdir / "peer.o"), "peer", host_cpu="x86-64")
    (workdir / "peer.cubin").write_bytes(compiled.__cubin__)
    return str(compiled.__ptx__).rstrip("\0")
