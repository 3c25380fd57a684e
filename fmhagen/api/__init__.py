"""`load`, `attention` and `spec_for`."""

from fmhagen.api import attend_op as attend_op
from fmhagen.api import released_ops as released_ops
