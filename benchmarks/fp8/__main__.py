"""Time the plain `fmhagen.attention` call in FP8 beside bf16 and the FP8 peers, and measure their errors."""

import sys

from benchmarks.fp8 import report
from benchmarks.fp8.rows import SECTIONS
from benchmarks.masks import command

if __name__ == "__main__":
    sys.exit(command.main("fp8", __doc__, SECTIONS, report.markdown, seconds=80))
