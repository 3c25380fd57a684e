"""Why three of NVIDIA's lints are accepted for some kernels, and that no others are."""

from fmhagen.codegen.emit.build import plan_file
from fmhagen.loading.sources import shipped_specs
from fmhagen.runtime.store.compiler import compile_script
from tests.support import lints, programs


def plan_of(name):
    return plan_file(shipped_specs()[name]).main


def test_a_correct_kernel_on_nvidias_own_one_slot_pipeline_draws_exactly_the_accepted_findings(tmp_path):
    found = compile_script([programs.SCRIPTS.resolve() / "one_slot.py"], "sm_100a", tmp_path).lints
    accepted = lints.ONE_SLOT_FINDINGS | lints.RESCALE_FINDINGS
    assert [code for code, text in accepted.items() if text not in found] == []
    assert lints.unexplained(found, plan_of("hd256_smemp")) == []


def test_a_finding_is_accepted_only_where_its_cause_is():
    others = ["stray output", "error: [C3] arrive count 1 does not match count=128", "warning[Missing]: TMEM load"]
    in_loop, rescale = f"error: [C3] {lints.ONE_SLOT_FINDINGS['C3']}", f"warning: [C9] {lints.RESCALE_FINDINGS['C9']}"
    report = "\n  detail\n".join([*others, rescale, in_loop])
    assert lints.unexplained(report, plan_of("hd256_smemp")) == others
    assert lints.unexplained(report, plan_of("hd128_tmemp")) == [*others, rescale]
    assert lints.unexplained(report, plan_of("hd128_causal_sm100")) == [*others, rescale, in_loop]
