"""What can be shown about the emulator with no GPU: its rewriting of PTX, its refusals and its messages."""

import pytest

from fmhagen.codegen.emit.build import plan_file
from fmhagen.emulate import schedule, schedules_for, under
from fmhagen.emulate.faults import RULES, fault_in
from fmhagen.emulate.names import Names, names_in
from fmhagen.emulate.retarget import retarget
from fmhagen.emulate.toolchain import DEVICE_CODE, assemble
from fmhagen.loading.sources import module_of, shipped_specs
from fmhagen.runtime.errors import KernelError

HEADER = ".version 9.0\n.target sm_100a\n.address_size 64\n.extern .shared .align 1024 .b8 smem[];\n"
RELINQUISH = "tcgen05.relinquish_alloc_permit.cta_group::%d.sync.aligned;"


def kernel(body, name="main", tuning=".reqntid 128, 1, 1"):
    return f"""
.visible .entry {name}(.param .u64 {name}_0)
{tuning}
{{
    .reg .b32 %r<4>; .reg .b64 %d<4>; .reg .pred %p;
    mov.b32 %r0, smem;
    {body}
    ret;
}}
"""


def user(body="", **options):
    return kernel(f"tcgen05.fence::after_thread_sync; {body}", **options)


@pytest.mark.parametrize(
    "instruction",
    [
        "tcgen05.cp.cta_group::2.128x256b [%r0], %d0;",
        "tcgen05.cp.cta_group::1.64x128b.warpx2::01_23 [%r0], %d0;",
        "tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r1}, [%r0];",
        "tcgen05.mma.sp.cta_group::2.kind::f16 [%r0], %d0, %d1, [%r2], %r1, %p;",
        "tcgen05.mma.ws.cta_group::1.kind::f16.collector::b0::fill [%r0], %d0, %d1, %r1, %p;",
        "tcgen05.mma.cta_group::1.kind::tf32 [%r0], %d0, %d1, %r1, %p;",
        "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%r0], %d0, %d1, %r1, [%r2], [%r3], %p;",
        "mbarrier.test_wait.parity.shared.b64 %p, [%r0], 0;",
        "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.cta_group::2;",
    ],
)
def test_an_instruction_that_is_not_modelled_is_refused_by_name(instruction):
    with pytest.raises(KernelError, match="does not model") as caught:
        retarget(HEADER + user(f"again: @!%p {instruction}"))
    assert instruction.split()[0].rstrip(";") in str(caught.value)


def test_an_instruction_that_hopper_lacks_is_refused_by_the_assembler():
    with pytest.raises(KernelError, match=r"neither Hopper nor the emulator(.|\n)*redux"):
        assemble(retarget(HEADER + user("redux.sync.max.f32 %r1, %r2, -1;")))


@pytest.mark.parametrize(
    ("ptx", "cause"),
    [
        (user() + user(name="other"), "at most one kernel"),
        (user(RELINQUISH % 1 + RELINQUISH % 2), "mixes cta_group::1 and cta_group::2"),
        (user(RELINQUISH % 2, tuning=".reqntid 640, 1, 1"), "up to 512 threads"),
        (user(tuning=""), "fixed, one-dimensional block"),
        (user(tuning=".reqntid 32, 4, 1"), "fixed, one-dimensional block"),
        (user(tuning=".reqntid 1024, 1, 1"), "up to 896 threads"),
        (user("\n.shared .b32 word;"), "all dynamic"),
    ],
)
def test_a_kernel_that_cannot_take_the_extra_warps_is_refused(ptx, cause):
    with pytest.raises(KernelError, match=cause):
        retarget(HEADER + ptx)


def test_other_kernels_of_the_module_keep_their_barriers_and_parameters():
    helper = kernel("bar.sync 0; add.rn.f32x2 %d0, %d1, %d2;", name="helper", tuning="")
    result = retarget(HEADER + helper + user("@%p bar.sync 0;"))
    first, second = result.ptx.split(".entry main")
    assert (result.name, result.parameters) == ("main", 1)
    assert "bar.sync 0;" in first and "emu_workspace" not in first and "f32x2" not in first
    assert "bar.sync" not in second and "@!%p bra" in second and ".reqntid 256" in second
    assert assemble(result).startswith(b"\x7fELF")


def test_a_mask_of_columns_is_refused_unless_it_hides_none():
    mma = "tcgen05.mma.ws.cta_group::1.kind::f16 [%r0], %d0, %d1, %r1, %p, {};"
    assert "emu_mma" in retarget(HEADER + user(mma.format(0))).ptx
    with pytest.raises(KernelError, match="mask of columns"):
        retarget(HEADER + user(mma.format("%d2")))


@pytest.mark.parametrize(
    ("opcode", "a", "form"),
    [
        ("cta_group::1.kind::f16", "[%r2]", 1),
        ("cta_group::2.kind::f8f6f4", "%d0", 4),
        ("ws.cta_group::1.kind::f8f6f4", "[%r2]", 7),
    ],
)
def test_the_device_code_is_told_the_form_of_an_mma(opcode, a, form):
    result = retarget(HEADER + user(f"tcgen05.mma.{opcode} [%r0], {a}, %d1, %r1, %p;"))
    assert f"[emu_p3], {form}; " in result.ptx
    assert assemble(result).startswith(b"\x7fELF")


def test_a_pairs_load_counts_at_the_barrier_of_the_cta_that_it_fills():
    load = "cp.async.bulk.tensor.1d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    result = retarget(HEADER + user(f"{RELINQUISH % 2} {load}.cta_group::2 [%r0], [%d0, {{%r1}}], [%r2+8];"))
    assert result.paired and "emu_pair_copy" in result.ptx and f"{load} [%r0], [%d0, {{%r1}}], [emu_at];" in result.ptx
    assert assemble(result).startswith(b"\x7fELF")


def test_every_rule_is_raised_by_the_device_code():
    source = "".join(path.read_text() for path in DEVICE_CODE.iterdir())
    assert [rule for rule in RULES if f", {rule}" not in source] == []


@pytest.mark.parametrize("name", ["hd128_causal_sm100", "hd256_smemp"])
def test_names_and_schedules_agree_with_the_plan(name):
    plan, constants = plan_file(shipped_specs()[name]).main, module_of(name).constants
    for channel in plan.channels:
        last = plan.smem[channel.barriers].end - 8
        assert names_in(constants).barrier(last) == f"mbarrier {channel.name}.empty[{channel.stages - 1}]"
    eager, late, *held = schedules_for(constants)
    assert (eager.late_mma, late.late_mma) == (False, True)
    assert [warp for each in held for warp in each.held_warps] == list(range(plan.role("idle").first_warp))
    assert len(held) == plan.teams + 3


def test_every_role_of_a_backward_kernel_is_held_in_turn():
    _, _, *held = schedules_for(module_of("hd128_train_sm100", "backward").constants)
    assert [each.name.removesuffix(" held") for each in held] == ["load", "mma", "derive 0", "derive 1", "add"]
    assert [warp for each in held for warp in each.held_warps] == list(range(16))


def test_a_schedule_lasts_for_its_block():
    with pytest.raises(ZeroDivisionError), under(schedule.LATE):
        assert schedule.current.get() == schedule.LATE
        raise ZeroDivisionError
    assert schedule.current.get() == schedule.EAGER


def test_a_deadlock_names_each_blocked_warp_and_its_barrier():
    names = Names({"softmax": range(4), "mma": [4]}, {64: "s.full[0]"})
    stands = [*[1 << 24 | 1 << 23 | 64] * 4, 1 << 24 | 72, 2 << 24 | 3, 4 << 24]
    fault = fault_in([1, 7, 0, 0, 0, *stands], "late", names)
    assert fault.rule == "DEADLOCK"
    assert str(fault).splitlines() == [
        "emulated with the schedule 'late': deadlock in CTA 7",
        "  warps 0 to 3 (softmax) wait at mbarrier s.full[0] for a phase of parity 1",
        "  warp 4 (mma) waits at the mbarrier at SMEM byte 72 for a phase of parity 0",
        "  warp 5 waits at named barrier 3",
    ]
    assert fault_in([0] * 37, "late", names) is None


def test_a_pairs_deadlock_shows_both_ctas():
    stands = [1 << 24 | 64, *[4 << 24] * 15, 5 << 24 | 1, *[4 << 24] * 15]
    assert str(fault_in([1, 6, 0, 1, 0, *stands], "eager", Names({"mma": [0]}, {64: "q.full[0]"}))).splitlines() == [
        "emulated with the schedule 'eager': deadlock in CTA 6",
        "  warp 0 (mma) waits at mbarrier q.full[0] for a phase of parity 0",
        "and deadlock in CTA 7",
        "  warp 0 (mma) waits at the cluster's barrier",
    ]
