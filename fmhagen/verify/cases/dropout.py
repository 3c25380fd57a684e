"""The other cases drop a quarter of the weights, and `visible_keys` checks exactly which."""

from fmhagen.runtime.call import dropout
from fmhagen.verify.inputs import with_probability
from fmhagen.verify.trial import Trial


def any_probability(trial: Trial) -> None:
    """From none of the weights to all."""
    inputs = trial.ragged([150, 70], [300, 200], heads=(4, 2))
    for p in (0.0, 0.001, 0.1, 0.5, 0.9, 1.0):
        trial.check(inputs.having(dropout=with_probability(inputs.others[dropout.KEY], p)), f"dropout_p {p}")
