"""Which of NVIDIA's findings count against a kernel, by its plan. The product goes by its module's constants."""

from fmhagen.runtime.store import lints


def false_alarms(plan):
    one_slot, p_in_smem = any(channel.stages == 1 for channel in plan.channels), plan.tmem and "p" not in plan.tmem
    return (lints.ONE_SLOT if one_slot else {}) | (lints.RESCALE if p_in_smem else {})


def unexplained(output, plan):
    return [finding.partition("\n")[0] for finding in lints.judge(output, false_alarms(plan))[1]]
