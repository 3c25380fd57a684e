"""Every number and every rule of a kernel. Templates only write down what is decided here."""

from ..model.plan import Plan
from ..spec.schema import Spec
from .sm90.planner import plan_sm90


def make_plan(spec: Spec) -> Plan:
    """The plan for `spec`, or a `Refusal`."""
    if spec.arch == "sm_100a":
        from .sm100.planner import plan_sm100

        return plan_sm100(spec)
    return plan_sm90(spec)
