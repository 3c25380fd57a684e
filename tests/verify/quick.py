"""Runs a case only as far as a test needs."""

from fmhagen.runtime.call.kernel import Kernel
from fmhagen.verify.cases import cases_of
from fmhagen.verify.forward_trial import ForwardTrial
from fmhagen.verify.gradient_trial import GradientTrial


class _Found(BaseException):
    pass


def finds(words, case, kernel, forward=None):
    """Whether the case has a miss with these words in it."""
    trial = ForwardTrial(kernel) if isinstance(kernel, Kernel) else GradientTrial(kernel, forward)
    check_guards = trial.check_guards

    def stop_once_found(label):
        check_guards(label)
        if words in "\n".join(trial.misses):
            raise _Found

    trial.check_guards = stop_once_found
    try:
        cases_of(kernel.interface)[case].run(trial)
    except _Found:
        return True
    return words in "\n".join(trial.misses)
