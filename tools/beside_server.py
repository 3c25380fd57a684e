"""Check that fmhagen installs beside a server without changing its packages, and runs a bundle there.

python -m tools.beside_server prepare DIR           compiles a bundle into DIR. Needs the DSL, but no GPU
SERVER_PYTHON -m tools.beside_server install DIR    installs this checkout into the server's environment. Needs no GPU
SERVER_PYTHON -m tools.beside_server run DIR        runs the bundle there. Needs a Hopper GPU
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

import fmhagen
from fmhagen.runtime.store.compiler import DSL_PACKAGE, installed_version
from fmhagen.verify import verify

ROOT = Path(__file__).parents[1]
SPEC = "llama3_serving"
CASES = ("ragged", "views", "lengths", "pages", "wrong_tensors")


def operands(device: str) -> list[Tensor]:
    return [torch.randn(2, 300, 8, 128, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in "qkv"]


def prepare(folder: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as specs:
        (spec := Path(specs, "call.yaml")).write_text(fmhagen.spec_for(*operands("meta"), causal=True, arch="sm_90a"))
        subprocess.run([sys.executable, "-m", "fmhagen", "compile", spec, SPEC, "-o", folder], check=True)
    return []


def install(folder: Path) -> list[str]:
    def pip(*command: str | Path) -> set[str]:
        done = subprocess.run([sys.executable, "-P", "-m", "pip", *command], stdout=subprocess.PIPE, text=True)
        if done.returncode and command[0] != "check":
            sys.exit(f"pip {command[0]} failed")
        return set(done.stdout.splitlines())

    packages, conflicts = pip("freeze", "--all", "--exclude", "fmhagen"), pip("check")
    pip("install", "--quiet", ROOT)
    after = pip("freeze", "--all")
    print("added:", *sorted(each.partition(" ")[0] for each in after - packages))
    return [f"{each} was replaced" for each in packages - after] + sorted(pip("check") - conflicts) + refusal(folder)


def refusal(folder: Path) -> list[str]:
    """Compiling under the server's DSL must name the cause and the remedy."""
    command = [sys.executable, "-P", "-m", "fmhagen", "compile", SPEC, "-o", str(folder)]
    print(error := subprocess.run(command, capture_output=True, text=True).stderr.strip())
    return [] if f"DSL {installed_version(DSL_PACKAGE)}" in error and "FMHAGEN_BUNDLE" in error else ["no refusal"]


def run(folder: Path) -> list[str]:
    os.environ["FMHAGEN_BUNDLE"] = str(folder)
    outcomes = list(verify(fmhagen.load(SPEC), CASES))
    print(f"{SPEC}: {sum(outcome.checks for outcome in outcomes)} checks", flush=True)
    return [f"{outcome.case}: {miss}" for outcome in outcomes for miss in outcome.misses] + replayed()


def replayed() -> list[str]:
    """A graph holds a launch only if apache-tvm-ffi has passed it torch's current stream."""
    *inputs, d_out = *operands("cuda"), operands("cuda")[0].detach()

    def step() -> list[Tensor]:
        out = fmhagen.attention(*inputs, causal=True)
        return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    exact = [each.detach().normal_().double().requires_grad_() for each in inputs]
    graph.replay()
    q, k, v = (each.transpose(1, 2) for each in exact)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    wanted = [out.detach(), *torch.autograd.grad(out, exact, d_out.double())]
    errors = [float((ours - each).norm() / each.norm()) for ours, each in zip(found, wanted, strict=True)]
    print("attention in a CUDA graph: out, dQ, dK and dV are off by", *(f"{error:.1e}" for error in errors))
    return [] if all(error < torch.finfo(torch.bfloat16).eps for error in errors) else ["attention is wrong"]


def main() -> int:
    steps = {step.__name__: step for step in (prepare, install, run)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    args = parser.parse_args()
    print(*(f"{name} {installed_version(name)}" for name in ("torch", "apache-tvm-ffi", DSL_PACKAGE)), sep=", ")
    misses = steps[args.step](args.folder)
    print("\n".join(misses) or "passed")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
