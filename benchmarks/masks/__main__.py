"""Time the plain `fmhagen.attention` call with `where`, `attn_mask` and `indices`, forward and backward."""

import sys

from benchmarks.masks import command, report
from benchmarks.masks.rows import SECTIONS

if __name__ == "__main__":
    sys.exit(command.main("masks", __doc__, SECTIONS, report.markdown, seconds=97))
