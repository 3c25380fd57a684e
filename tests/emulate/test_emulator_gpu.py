"""The emulator's rules, each broken in turn in a real kernel, and races that break none and need a schedule.

For a GPU host with no DSL, `python -m tests.emulate.test_emulator_gpu BUNDLE` adds the broken kernels to a bundle.
"""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from fmhagen.emulate import EmulationFault, Emulator, schedules_for, under
from fmhagen.emulate.names import names_in
from fmhagen.loading.sources import module_of
from fmhagen.runtime.module import Module
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.target import Target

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

# For each schedule: the lines of the module before which a signal moves, and that signal.
EARLY_SIGNALS = {
    "late": r"( +issue_gemm\(qk.*\n.*\n)( +commit\(shared\.kv\.empty\(k_use\)\)\n)",
    "correction held": r"( +factor = shared\.sFactor.*\n)(.*shared\.factor\.empty.*\n)",
}


@pytest.fixture(autouse=True)
def _needs_hopper(arch):
    if arch != "sm_90a":
        pytest.skip("the emulator runs on Hopper")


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
    return Target(
        module, Saboteur(names_in(module.constants), rule=rule) if rule else Emulator.for_module(module.constants)
    )


@pytest.mark.parametrize("rule", BREAKS)
def test_a_broken_rule_is_named_and_the_next_kernel_still_runs(rule):
    import torch

    from fmhagen.runtime.loader import load_target

    q, k, v = torch.randn(3, 1, 300, 2, 64, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(EmulationFault) as caught:
        load_target(target(rule))(q, k, v)
    assert caught.value.rule == rule
    assert BREAKS[rule][2] in str(caught.value)
    expected = torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2).float() for t in (q, k, v)))
    torch.testing.assert_close(load_target(target())(q, k, v).transpose(1, 2).float(), expected, atol=1e-2, rtol=1e-2)


def racing_target(schedule):
    sound = target()
    text, count = re.subn(EARLY_SIGNALS[schedule], r"\2\1", sound.module.text)
    assert count == 1
    return replace(sound, module=Module.parse(sound.module.name, text))


@pytest.mark.parametrize("name", EARLY_SIGNALS)
def test_a_schedule_turns_a_slot_released_too_early_into_a_wrong_result(name):
    from fmhagen.runtime.loader import load_target
    from fmhagen.verify import verify

    (schedule,) = (each for each in schedules_for(target().module.constants) if each.name == name)
    with under(schedule):
        sound, racing = (next(verify(load_target(each), ["many_tiles"])) for each in (target(), racing_target(name)))
    assert not sound.misses
    assert racing.misses and not any("EmulationFault" in miss for miss in racing.misses)


if __name__ == "__main__":
    for each in [*map(target, [None, *BREAKS]), *map(racing_target, EARLY_SIGNALS)]:
        Bundle(Path(sys.argv[1])).ensure(each)
