"""Why three of NVIDIA's lints are accepted for kernels with a channel of one slot, and that no others are."""

import lints
import programs

from fmhagen.codegen.build import plan_file
from fmhagen.runtime.compiler import compile_script
from fmhagen.sources import shipped_specs


def test_a_correct_kernel_on_nvidias_own_one_slot_pipeline_draws_exactly_the_accepted_findings(tmp_path):
    found = compile_script([programs.SCRIPTS.resolve() / "one_slot.py"], "sm_100a", tmp_path).lints
    assert [code for code, text in lints.ONE_SLOT_FINDINGS.items() if text not in found] == []
    assert lints.unexplained(found, plan_file(shipped_specs()["hd128_tmemp"])) == []


def test_other_findings_count_and_so_do_these_without_a_one_slot_channel():
    one_slot, rings = (plan_file(shipped_specs()[name]) for name in ("hd128_tmemp", "hd128_causal_sm100"))
    accepted = "error: [C3] mbarrier arrive inside a structured loop"
    others = ["stray output", "error: [C3] arrive count 1 does not match count=128", "warning[Missing]: TMEM load"]
    report = "\n  detail\n".join([*others, accepted])
    assert lints.unexplained(report, one_slot) == others
    assert lints.unexplained(report, rings) == [*others, accepted]
