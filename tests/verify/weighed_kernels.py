"""Stand-ins for the kernels of specs with a sigmoid, a ReLU or a fixed maximum."""

from tests.support.fake_weights import OffsetAttention, PointwiseBackward
from tests.support.fakes import ALIBI
from tests.verify.masked_kernels import interface_of

SIGMOID = "mask: causal\nsoftmax: {function: sigmoid, offset: 8.3}"
RELU = f"dtype: fp16\nbatch: varlen\nsoftmax: {{function: relu, score: '{ALIBI}', parameters: [slope]}}"
BIASED = "mask: {tensor: fp32}\nsoftmax: {function: relu, offset: 0.5}\nbackward: {bias: true}"
FIXED = "mask: causal\ndtype: fp16\nsoftmax: {offset: 2, sink: true}"

# The cases that each right kernel runs: those that are about an offset, and those others that treat one apart.
_OWN = {"far_logits", "any_scale", "visible_keys"}
RIGHT = {
    (SIGMOID, "forward"): _OWN | {"nan_key", "later_tokens", "empty"},
    (SIGMOID, "backward"): {"far_logits", "expanded_gradients", "views", "empty"},
    (RELU, "forward"): _OWN | {"nan_key"},
    (RELU, "backward"): {"any_scale", "visible_keys"},
    (BIASED, "backward"): {"full_blocks", "dense_bias"},
    (FIXED, "forward"): _OWN | {"beyond_the_maximum", "sinks", "later_tokens"},
}


def cases_run(direction):
    return {case for (_, its_direction), cases in RIGHT.items() if its_direction == direction for case in cases}


def kernel_of(lines, direction="forward", kind=None):
    kind = kind or (OffsetAttention if direction == "forward" else PointwiseBackward)
    return kind(**interface_of(lines, direction).model_dump()).kernel()
