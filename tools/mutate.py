"""Measure what the emulator and NVIDIA's lints catch: break a kernel in one place at a time, and see who notices.

    python -m tools.mutate compile FOLDER    needs the DSL, but no GPU
    python -m tools.mutate run FOLDER        needs a Hopper GPU

A mutant lacks one wait or fence, or has one TMEM offset moved by a column.
"""

import argparse
import ast
import multiprocessing
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult
from pathlib import Path

from fmhagen.cli.compile import compile_all
from fmhagen.emulate import schedules_for, under
from fmhagen.loading.sources import module_of, target_of
from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.interface import Direction
from fmhagen.runtime.module import Module
from fmhagen.runtime.store.bundle import Bundle
from fmhagen.runtime.store.target import Target

KERNELS: dict[str, tuple[Direction, list[str]]] = {
    "hd128_tmemp": ("forward", []),
    "hd512_causal_sm100": ("forward", []),
    "hd128_train_sm100": ("backward", ["mask.left=200", "mask.right=0"]),  # unmasked, it never has a job of no steps
}
CASES = {"forward": ("many_tiles", "growing_maximum"), "backward": ("many_tiles", "few_key_tiles", "random_shapes")}
PROCESSES = 12
SECONDS = 60  # that a mutant may go on after the one before it has ended
FLOOR = 0.9


@dataclass(frozen=True)
class Mutant:
    change: str
    target: Target


def target_for(name: str, text: str) -> Target:
    return target_of(Module.parse(name, text), emulate=True)


def original(kernel: str) -> Target:
    return target_of(module_of(kernel, *KERNELS[kernel]), emulate=True)


def mutants_of(kernel: str) -> Iterator[Mutant]:
    text = original(kernel).module.text
    for number, (change, mutated) in enumerate([*removals(text), *shifts(text)]):
        yield Mutant(change, target_for(f"{kernel}_{number}", mutated))


def removals(text: str) -> Iterator[tuple[str, str]]:
    """A function that only wraps one wait or fence is left alone: each of its calls is removed instead."""
    lines = text.splitlines(keepends=True)
    for function in ast.walk(ast.parse(text)):
        if isinstance(function, ast.FunctionDef) and len(function.body) - bool(ast.get_docstring(function)) > 1:
            for node in ast.walk(function):
                match node:
                    case ast.Expr(ast.Call(callee)) if re.search(r"wait|fence|sync_|\.barrier$", ast.unparse(callee)):
                        nothing = f"{' ' * node.col_offset}pass\n"
                        mutated = [*lines[: node.lineno - 1], nothing, *lines[node.end_lineno :]]
                        yield f"{function.name} without {ast.unparse(node)}", "".join(mutated)


def shifts(text: str) -> Iterator[tuple[str, str]]:
    """Each use of an offset on its own, and each definition, which moves all of its uses together."""
    for match in re.finditer(r"^TMEM_[A-Z]{1,2} = \d+|(?<=\+ )TMEM_[A-Z]{1,2}\b", text, re.M):
        functions = re.findall(r"^def (\w+)", text[: match.start()], re.M)
        where = "everywhere" if "=" in match[0] else f"in {functions[-1]}"
        yield f"{match[0]} + 1 {where}", f"{text[: match.end()]} + 1{text[match.end() :]}"


def lint_codes(bundle: Bundle, target: Target) -> set[str]:
    return set(re.findall(r"^(?:warning|error)\W+(?:nvvm-diag:)?(\w+)\]", bundle.entries()[target.key].lints, re.M))


def first_miss(bundle: Bundle, target: Target) -> str | None:
    from fmhagen.runtime.loader import load_target
    from fmhagen.verify import verify

    kernel, cases = load_target(target, bundle.folder), CASES[target.module.interface.direction]
    for schedule in schedules_for(target.module.constants):
        with under(schedule):
            try:
                misses = next(filter(None, (each.misses for each in verify(kernel, cases))), None)
            except KernelError:
                return f"{schedule.name}: a fault of the GPU"
        if misses:
            fault = re.search(r"emulated with the schedule '.*?': (.*)", misses[-1], re.S)
            return f"{schedule.name}: {' '.join(fault[1].split()) if fault else 'wrong result'}"
    return None


def miss_of(run: AsyncResult[str | None]) -> str | None:
    try:
        return run.get(SECONDS)
    except multiprocessing.TimeoutError:
        return "it hangs"


def compile_mutants(bundle: Bundle, kernel: str) -> bool:
    return compile_all([original(kernel), *(mutant.target for mutant in mutants_of(kernel))], bundle)


def run_mutants(bundle: Bundle, kernel: str) -> bool:
    """Each runs in a process of its own, which it may ruin."""
    sound, mutants, verdicts = original(kernel), list(mutants_of(kernel)), []
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fmhagen.verify", "fmhagen.runtime.loader"])
    with context.Pool(PROCESSES, maxtasksperchild=1) as pool:
        first, *runs = [pool.apply_async(first_miss, (bundle, each)) for each in (sound, *(m.target for m in mutants))]
        if miss := miss_of(first):
            sys.exit(f"{kernel} fails as it is: {miss}")
        for mutant, run in zip(mutants, runs, strict=True):
            lints, miss = lint_codes(bundle, mutant.target) - lint_codes(bundle, sound), miss_of(run)
            verdicts.append((bool(miss), bool(lints)))
            print(f"{'caught  ' if miss or lints else 'SURVIVED'} {mutant.change}")
            print(f"         emulator: {miss or 'nothing'}; lints: {', '.join(sorted(lints)) or 'nothing'}", flush=True)
    caught, (by_emulator, by_lints) = sum(map(any, verdicts)), map(sum, zip(*verdicts, strict=True))
    print(f"{sound}: {caught} of {len(verdicts)} caught, {by_emulator} by the emulator and {by_lints} by the lints")
    return caught >= FLOOR * len(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["compile", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=list(KERNELS), help="may be repeated")
    arguments = parser.parse_args()
    step = compile_mutants if arguments.step == "compile" else run_mutants
    passed = [step(Bundle(arguments.folder), kernel) for kernel in arguments.only or KERNELS]
    sys.exit(int(not all(passed)))
