"""The findings of NVIDIA's lints that any ring of one slot draws. test_lints.py shows them on a correct kernel."""

import re

ONE_SLOT_FINDINGS = {
    "C3": "mbarrier arrive inside a structured loop",
    "C9": "tcgen05.st (TMEM write) is reachable after mbarrier.wait on a barrier arrived by tcgen05.commit",
    "C12": "prologue arrive(s) before a loop-body wait with loop-derived parity",
}


def headlines(lints):
    return [finding.partition("\n")[0] for finding in re.split(r"^(?=warning|error)", lints, flags=re.M) if finding]


def unexplained(lints, plan):
    """The findings that count against a kernel: all of them, unless it has a channel of one slot."""
    accepted = ONE_SLOT_FINDINGS.items() if any(channel.stages == 1 for channel in plan.channels) else ()
    return [
        line for line in headlines(lints) if not any(f"{code}]" in line and text in line for code, text in accepted)
    ]
