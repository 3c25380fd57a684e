"""The rules that the emulator enforces, and the message for each."""

from collections.abc import Sequence
from itertools import groupby

from fmhagen.emulate.names import Names
from fmhagen.runtime.errors import KernelError

# The device code reports a rule by its position here, with two numbers: {0} and {1}. {barrier} is the mbarrier at {0}.
# Libraries in released bundles do so too, so a new rule goes last.
RULES = {
    "DEADLOCK": "deadlock",
    "MBARRIER_UNINITIALIZED": "uses {barrier}, which was never initialised",
    "MBARRIER_OVERRUN": "arrives on {barrier} before any wait has seen its previous phase end",
    "MBARRIERS_TOO_SCATTERED": "initialises {barrier}, 2 KB or more from another, which the emulator does not model",
    "NAMED_BARRIER_OPERANDS": "uses named barrier {0} with {1} threads; ids end at 15 and counts are whole warps",
    "SIGNAL_BEFORE_WAIT_LD": "signals a barrier with a TMEM load in flight: tcgen05.wait::ld is missing",
    "SIGNAL_BEFORE_WAIT_ST": "signals a barrier with a TMEM store in flight: tcgen05.wait::st is missing",
    "SIGNAL_BEFORE_FENCE": "signals a barrier after using TMEM: tcgen05.fence::before_thread_sync is missing",
    "OPERATION_BEFORE_FENCE": "uses TMEM after waiting at a barrier: tcgen05.fence::after_thread_sync is missing",
    "MISSING_PROXY_FENCE": "has an MMA or TMA read ordinary stores near SMEM byte {0}: fence.proxy.async is missing",
    "EXIT_BEFORE_BULK_WAIT": "exits while a TMA store may still read its SMEM: cp.async.bulk.wait_group is missing",
    "ALLOCATION_SIZE": "allocates {0} TMEM columns, which is not a power of two from 32 to 512",
    "ALLOCATION_AFTER_RELINQUISH": "allocates TMEM after the CTA gave up its right to",
    "SECOND_ALLOCATION": "makes a second TMEM allocation, which the emulator does not model",
    "BAD_RELEASE": "releases {0} TMEM columns, but no allocation has that address and size",
    "RELEASE_WHILE_IN_USE": "releases TMEM while a load, a store or an MMA is in flight",
    "NEVER_RELEASED": "exits with {0} TMEM columns still allocated",
    "TMEM_NOT_ALLOCATED": "uses TMEM while none is allocated",
    "TMEM_OUT_OF_BOUNDS": "uses TMEM columns [{0}, {1}), which leave the allocation",
    "WRONG_LANE_QUARTER": "addresses TMEM lane {0}, but its quarter starts at lane {1}",
    "ADDRESS_NOT_UNIFORM": "gives different TMEM addresses from different lanes",
    "ACCESS_RACES_ACCESS": "uses TMEM column {0} while warp {1} has a load or store of it in flight",
    "ACCESS_RACES_MMA": "uses TMEM columns [{0}, {1}) while an MMA on them is in flight",
    "MMA_RACES_ACCESS": "issued an MMA on TMEM column {0} while warp {1} has a load or store of it in flight",
    "MMA_RACES_MMA": "issues an MMA into TMEM columns [{0}, {1}) that conflicts with an unordered MMA in flight",
    "MMA_LANES": "issues an MMA that does not cover all 128 TMEM lanes, which the emulator does not model",
    "INSTRUCTION_DESCRIPTOR": "gives the instruction descriptor {0:#x}: not a dense MMA of a modelled type and shape",
    "MATRIX_DESCRIPTOR": "gives the matrix descriptor {0:08x}:{1:08x}, in which a fixed or unmodelled field is wrong",
    "SWIZZLE_ALIGNMENT": "gives an MMA operand at SMEM byte {0}, which is not in the first row of a swizzle pattern",
    "SMEM_OUT_OF_BOUNDS": "gives an MMA operand at SMEM bytes [{0}, {1}], which leave the CTA's SMEM",
    "SECOND_ISSUER": "issues MMAs or commits from thread {0} and from thread {1}; the emulator models one issuer",
    "CLUSTER_LAUNCH": "runs in a cluster of {0} CTAs; the emulator models as many as its cta_group, side by side in x",
    "GATHER_BEFORE_FENCE": "issues or calls for an MMA after waiting for a gathered tile: fence.proxy.async is missing",
    "PEER_HAS_EXITED": "signals {barrier} in the other CTA, which has exited",
    "WAIT_IN_PEER": "waits at {barrier} of the other CTA",
    "PEER_NOT_ALLOCATED": "issues an MMA while the other CTA does not have the same TMEM allocated",
    "USE_AFTER_PEER_RELEASE": "uses TMEM after the other CTA has begun to release the pair's",
    "SECOND_CTA_ISSUES": "issues an MMA or a commit; the emulator models only the leader doing so",
    "COMMIT_OUTSIDE_CLUSTER": "commits to the CTAs of the mask {0:#x}, which are not all in the cluster",
    "PAIR_COPY_BARRIER": "counts a load of cta_group::2 at {barrier}; only the leader's, of one arrival, is modelled",
    "ENDLESS_POLLING": "has polled global memory for seconds",
    "PEER_BEFORE_CLUSTER_BARRIER": "signals {barrier} in the other CTA before the cluster's barrier has shown it ready",
    "SIGNAL_BEFORE_INIT_FENCE": "signals a barrier after initialising mbarriers: fence.mbarrier_init is missing",
    "BULK_STORE_BEFORE_WARP_SYNC": "starts a TMA store of what its lanes have written: bar.warp.sync is missing",
    "STORE_BEFORE_WARP_SYNC": "writes SMEM after one lane has waited for a TMA store: bar.warp.sync is missing",
}
_OF_THE_WHOLE_CTA = ("NEVER_RELEASED", "CLUSTER_LAUNCH")
_AT_MBARRIER, _AT_NAMED_BARRIER, _AT_CLUSTER_BARRIER = 1, 2, 5  # as in device/state.cuh


class EmulationFault(KernelError):
    """An emulated kernel deadlocked or broke a rule of the ISA. The CUDA context is still usable."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.rule = rule


def rule_enum() -> str:
    """The rules as C++. Zero means that none was broken."""
    return f"enum Rule : unsigned {{ NO_FAULT, {', '.join(RULES)} }};\n"


def fault_in(report: Sequence[int], schedule: str, names: Names) -> EmulationFault | None:
    """The fault in the words of a launch's report, which start at its `rule` field."""
    code, cta, warp, first, second, *stands = report
    if code == 0:
        return None
    rule = list(RULES)[code - 1]
    what = RULES[rule].format(first, second, barrier=names.barrier(first))
    if rule == "DEADLOCK":
        ctas = (stands[: len(stands) // 2], stands[len(stands) // 2 :]) if first else (stands,)
        what = "\nand ".join(
            "\n  ".join([f"{what} in CTA {cta + rank}", *_blocked_warps(own, names)]) for rank, own in enumerate(ctas)
        )
    elif rule in _OF_THE_WHOLE_CTA:
        what = f"CTA {cta} {what}"
    else:
        what = f"warp {warp}{names.role(warp)} of CTA {cta} {what}"
    return EmulationFault(rule, f"emulated with the schedule '{schedule}': {what}")


def _blocked_warps(stands: Sequence[int], names: Names) -> list[str]:
    lines = []
    for (stand, role), group in groupby(range(len(stands)), key=lambda warp: (stands[warp], names.role(warp))):
        first, *others = group
        who = f"warps {first} to {others[-1]}{role} wait" if others else f"warp {first}{role} waits"
        if stand >> 24 == _AT_MBARRIER:
            lines.append(f"{who} at {names.barrier(stand & 0x7FFFFF)} for a phase of parity {stand >> 23 & 1}")
        elif stand >> 24 == _AT_NAMED_BARRIER:
            lines.append(f"{who} at named barrier {stand % 16}")
        elif stand >> 24 == _AT_CLUSTER_BARRIER:
            lines.append(f"{who} at the cluster's barrier")
    return lines
