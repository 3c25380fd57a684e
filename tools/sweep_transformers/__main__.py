"""Compare fmhagen with eager attention in every model type of Transformers, or in those named.

python -m tools.sweep_transformers [TYPE ...] [--sample N] [--verbose]

It needs no GPU and no network. The status is 1 if a result is wrong, or an error does not name fmhagen and a cause.
"""

import argparse
import collections
import os
import random
import sys
import warnings

os.environ["HF_HUB_OFFLINE"] = "1"  # some configs would download a backbone's, and the hub reads this on import

import torch
import transformers

from tools.sweep_transformers.compare import Outcome, findings_of, worst
from tools.sweep_transformers.isolation import sweep


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="also N types, drawn with a fixed seed")
    parser.add_argument("--verbose", action="store_true", help="print every case, and not only a type's worst")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for eager; fmhagen gets five times as many")
    arguments = parser.parse_args()
    known = sorted(transformers.CONFIG_MAPPING.keys())
    if unknown := set(arguments.types) - set(known):
        parser.error(f"Transformers {transformers.__version__} has no model type {min(unknown)}")
    types = list(dict.fromkeys([*arguments.types, *random.Random(0).sample(known, arguments.sample)]))
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    list(findings_of("llama"))  # what this imports, every process inherits
    counts: collections.Counter[Outcome] = collections.Counter()
    for model_type, findings in sweep(types or known, arguments.timeout):
        counts[worst(findings).outcome] += 1
        for outcome, case, detail in findings if arguments.verbose else [worst(findings)]:
            print(f"{model_type}\t{outcome.name}\t{case}\t{detail}", flush=True)
    print(f"\nTransformers {transformers.__version__}, {counts.total()} model types")
    for outcome in Outcome:
        print(f"{counts[outcome]:5}  {outcome.value}")
    return int(bool(counts[Outcome.WRONG] or counts[Outcome.OBSCURE]))


if __name__ == "__main__":
    sys.exit(main())
