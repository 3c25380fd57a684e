"""Tells the false alarms of NVIDIA's synchronisation lints from other findings. docs/blackwell.md has the reasons."""

import re
from collections.abc import Mapping

# Any barrier of a one-slot ring draws these.
ONE_SLOT = {
    "C3": "mbarrier arrive inside a structured loop",
    "C12": "prologue arrive(s) before a loop-body wait with loop-derived parity",
}
# Rescaling an accumulator draws this, in a kernel whose MMAs take no operand from TMEM.
RESCALE = {"C9": "tcgen05.st (TMEM write) is reachable after mbarrier.wait on a barrier arrived by tcgen05.commit"}

_SLOT_BYTES = 16  # its full and its empty mbarrier


def findings(output: str) -> list[str]:
    """Each starts at the margin. Its details are indented, but for the `>` that marks a line of source."""
    return [finding.rstrip() for finding in re.split(r"^(?=[^\s>])", output, flags=re.MULTILINE) if finding.strip()]


def false_alarms(constants: Mapping[str, int]) -> dict[str, str]:
    """Those whose cause is present in the module with these constants: the words of each, by its code."""
    smem = {name: offset for name, offset in constants.items() if name.startswith("SMEM_")}
    one_slot = any(name.endswith("_BARRIERS") and at + _SLOT_BYTES in smem.values() for name, at in smem.items())
    p_in_smem = "TMEM_O" in constants and "TMEM_P" not in constants
    return (ONE_SLOT if one_slot else {}) | (RESCALE if p_in_smem else {})


def judge(output: str, alarms: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The codes of the false alarms that were raised, and every other finding in full."""
    codes, others = set(), []
    for finding in findings(output):
        headline = finding.partition("\n")[0]
        if known := {code for code, words in alarms.items() if f"{code}]" in headline and words in headline}:
            codes |= known
        else:
            others.append(finding)
    return sorted(codes, key=lambda code: int(code[1:])), others


def report(output: str, constants: Mapping[str, int]) -> tuple[str, str]:
    """One line for the false alarms, and the text of the other findings. Either may be empty."""
    codes, others = judge(output, false_alarms(constants))
    calm = f"  NVIDIA's lints raised {', '.join(codes)}: known to be false for this layout (docs/blackwell.md)"
    return calm if codes else "", re.sub(r"(?m)^(?=.)", "  ", "\n".join(others))
