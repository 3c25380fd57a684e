"""Transformers models in training with fmhagen. Run as `python -m benchmarks.training`.

loss: small Llama, gpt-oss and Gemma 4 models over 50 steps, beside eager attention.
step: the time and peak memory of a Gemma 4-shaped step on 16k tokens, beside sdpa and a tuned flex_attention.
"""

import argparse
import os
import traceback
from collections.abc import Iterator, Sequence

import torch
import transformers

from benchmarks.training import flex, loss, step


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.training", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=("loss", "step"))
    parser.add_argument("--record", metavar="FOLDER", help="only write the specs that it needs there, with no GPU")
    args = parser.parse_args(argv)
    if args.record:
        os.environ.update(FMHAGEN_RECORD=args.record, FMHAGEN_ARCH="sm_90a")
        if args.only != "step":
            loss.record()
        if args.only != "loss":
            step.record()
        return 0
    if not torch.cuda.is_available():
        parser.exit(1, "error: this needs a Hopper GPU, and torch finds none\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Transformers {transformers.__version__}")
    search = None if args.only == "loss" else flex.Search()  # it compiles during the first part, which times nothing
    whole = args.only == "step" or _show(loss.table("cuda"))
    if search:
        blocks = search.best()
        print(f"flex_attention's kernel_options, by head dim: {blocks}")
        whole &= _show(step.table("cuda", blocks))
    return 0 if whole else 1


def _show(lines: Iterator[str]) -> bool:
    """A part that fails does not stop the next."""
    try:
        for line in lines:
            print(line, flush=True)
    except Exception:
        traceback.print_exc()
        return False
    return True


if __name__ == "__main__":
    raise SystemExit(main())
