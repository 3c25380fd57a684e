"""The findings of NVIDIA's lints that are false alarms. test_lints.py shows all three on a small correct kernel."""

import re

# Any barrier of a one-slot ring draws these.
ONE_SLOT_FINDINGS = {
    "C3": "mbarrier arrive inside a structured loop",
    "C12": "prologue arrive(s) before a loop-body wait with loop-derived parity",
}
# Rescaling an accumulator draws this, in a kernel whose MMAs take no operand from TMEM.
RESCALE_FINDINGS = {
    "C9": "tcgen05.st (TMEM write) is reachable after mbarrier.wait on a barrier arrived by tcgen05.commit",
}


def headlines(lints):
    return [finding.partition("\n")[0] for finding in re.split(r"^(?=warning|error)", lints, flags=re.M) if finding]


def unexplained(lints, plan):
    """The findings that count against the kernel of this plan."""
    accepted = {}
    if any(channel.stages == 1 for channel in plan.channels):
        accepted |= ONE_SLOT_FINDINGS
    if plan.tmem and "p" not in plan.tmem:
        accepted |= RESCALE_FINDINGS
    return [
        line
        for line in headlines(lints)
        if not any(f"{code}]" in line and text in line for code, text in accepted.items())
    ]
