"""Check that what a release compiled still runs, and that its specs build to kernels with the same arguments.

python -m tools.released prepare DIR    the release compiles a bundle into DIR. Needs git and the DSL, but no GPU
python -m tools.released run DIR        this checkout runs that bundle. Needs a Hopper GPU, but no DSL
"""

import argparse
import ast
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import fmhagen
from fmhagen.codegen.emit.build import module_text
from fmhagen.verify import verify
from tools.released import calls

FIRST_RELEASE = "fd0a204735d4a45c343ba3381e5a9a041772ef44"
CASES = ("ragged", "empty", "views", "lengths", "pages", "split_counts", "wrong_tensors")  # of how a library is called


def parameters(module: str) -> str:
    """Those of the module's FmhaKernel."""
    (kernel,) = (node for node in ast.parse(module).body if getattr(node, "name", "") == "FmhaKernel")
    (call,) = (node for node in ast.walk(kernel) if isinstance(node, ast.FunctionDef) and node.name == "__call__")
    return ast.unparse(call.args)


def prepare(folder: Path, commit: str) -> list[str]:
    with tempfile.TemporaryDirectory() as checkout:

        def release(*command: object) -> None:
            environment = os.environ | {"PYTHONPATH": checkout}
            subprocess.run([sys.executable, *map(str, command)], cwd=checkout, env=environment, check=True)

        archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        release(Path(calls.__file__).resolve(), "specs")
        release("-m", "fmhagen", "build", "specs")
        release("-m", "fmhagen", "compile", "specs", "-o", folder / "bundle", "--emulate")
        shutil.copytree(Path(checkout, "specs"), folder / "specs", dirs_exist_ok=True)
        return [
            f"{spec.stem} builds to a kernel with other arguments"
            for spec in sorted(folder.glob("specs/*.yaml"))
            if parameters(module_text(spec)) != parameters(Path(checkout, "generated", f"{spec.stem}.py").read_text())
        ]


def run(folder: Path) -> list[str]:
    os.environ["FMHAGEN_BUNDLE"] = str(folder / "bundle")
    warnings.filterwarnings("ignore", ".*the kernel of another version of fmhagen")
    kernels = {spec.stem: fmhagen.load(spec, emulate=True) for spec in sorted(folder.glob("specs/*.yaml"))}
    misses = []
    for name, kernel in kernels.items():
        outcomes = list(verify(kernel, CASES))
        print(f"load({name}): {sum(outcome.checks for outcome in outcomes)} checks", flush=True)
        misses += [f"{name}, {outcome.case}: {miss}" for outcome in outcomes for miss in outcome.misses]
    for name, (arguments, options) in calls.calls("cuda").items():
        found, wanted = fmhagen.attention(**arguments, **options), kernels[f"call_{name}"](**arguments)
        print(f"attention: {name}")
        if not all(map(torch.equal, found, wanted)):
            misses.append(f"{name}: attention and the loaded kernel differ")
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "run"])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--commit", default=FIRST_RELEASE, help="the release to prepare (default: the first)")
    args = parser.parse_args()
    misses = prepare(args.folder, args.commit) if args.step == "prepare" else run(args.folder)
    print("\n".join(misses) or "passed")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
