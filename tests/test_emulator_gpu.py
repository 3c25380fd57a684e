"""The emulator's rules, each broken in turn in the PTX of a real kernel.

For a GPU host with no DSL, `python tests/test_emulator_gpu.py BUNDLE` adds the broken kernels to a bundle.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from fmhagen.emulate import EmulationFault, Emulator
from fmhagen.emulate.names import names_in
from fmhagen.runtime.bundle import Bundle
from fmhagen.runtime.target import Target
from fmhagen.sources import module_of

pytestmark = pytest.mark.gpu

MMA = r"(tcgen05\.mma\S+\s+\[[^]]*\], [^,]+, )([^,]+), ([^,]+)([^;]*;)"
LOAD = r"(tcgen05\.ld[^[]+)\[([^]+]*)\];"

# For each rule: a pattern, what replaces it, and words that the message must have.
BREAKS = {
    "DEADLOCK": (r"tcgen05\.commit[^;]*;", "", "warps 0 to 3 (softmax) wait at mbarrier s.full[0]"),
    "WRONG_LANE_QUARTER": (LOAD, r"{ .reg .b32 t; xor.b32 t, \2, 0x200000; \1[t]; }", "(softmax)"),
    "TMEM_OUT_OF_BOUNDS": (LOAD, r"{ .reg .b32 t; add.s32 t, \2, 256; \1[t]; }", "[256, 288)"),
    "ALLOCATION_SIZE": (r"(tcgen05\.alloc[^,]*), [^;]*;", r"\1, 192;", "192 TMEM columns"),
    "NEVER_RELEASED": (r"tcgen05\.dealloc[^;]*;", "", "256 TMEM columns"),
    "MATRIX_DESCRIPTOR": (MMA, r"{ .reg .b64 t; xor.b64 t, \2, 0x400000000000; \1t, \3\4 }", "(mma)"),
    "SWIZZLE_ALIGNMENT": (MMA, r"{ .reg .b64 t; add.s64 t, \2, 8; \1t, \3\4 }", "(mma)"),
    "INSTRUCTION_DESCRIPTOR": (MMA, r"{ .reg .b32 t; xor.b32 t, \3, 0x80; \1\2, t\4 }", "(mma)"),
}


@dataclass(frozen=True)
class Saboteur(Emulator):
    rule: str = ""

    @property
    def name(self):
        return f"{super().name}-{self.rule}"

    def link_inputs(self, ptx, workdir):
        broken, count = re.subn(*BREAKS[self.rule][:2], ptx)
        assert count
        return super().link_inputs(broken, workdir)


def target(rule=None):
    module = module_of("hd64_tmemp")
    return Target(module, Saboteur(names_in(module.text), rule=rule) if rule else Emulator.for_module(module.text))


@pytest.mark.parametrize("rule", BREAKS)
def test_a_broken_rule_is_named_and_the_next_kernel_still_runs(rule, arch):
    import torch

    from fmhagen.runtime.loader import load_target

    if arch != "sm_90a":
        pytest.skip("the emulator runs on Hopper")
    q, k, v = torch.randn(3, 1, 300, 2, 64, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(EmulationFault) as caught:
        load_target(target(rule))(q, k, v)
    assert caught.value.rule == rule
    assert BREAKS[rule][2] in str(caught.value)
    expected = torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2).float() for t in (q, k, v)))
    torch.testing.assert_close(load_target(target())(q, k, v).transpose(1, 2).float(), expected, atol=1e-2, rtol=1e-2)


if __name__ == "__main__":
    for each in [None, *BREAKS]:
        Bundle(Path(sys.argv[1])).ensure(target(each))
