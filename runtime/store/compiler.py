"""From a module's text to a shared library. It takes the DSL and a C compiler, but no GPU and no CUDA toolkit."""

import contextlib
import ctypes
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fmhagen.runtime.errors import KernelError
from fmhagen.runtime.hardware import ELEMENTS
from fmhagen.runtime.module import Module, file_stem
from fmhagen.runtime.store.cubin import registers_and_spills
from fmhagen.runtime.store.lints import findings
from fmhagen.runtime.store.scratch import run_in
from fmhagen.runtime.store.target import Emulator

DSL_PACKAGE = "nvidia-cutlass-dsl"
OLDEST_DSL = (4, 9)  # earlier releases have miscompiled SMEM broadcasts
TIME_LIMIT = 300  # seconds; a kernel takes a few, but the DSL can unroll without end

_OR_A_BUNDLE = "or run `fmhagen compile` on another machine and point FMHAGEN_BUNDLE at the result"


@dataclass(frozen=True)
class Build:
    """The files of one compilation, which last as long as its working folder."""

    library: Path
    ptx: Path
    cubin: Path  # always for the real target, also where the library holds an emulated image
    cuda: str
    registers: int
    spill_bytes: int
    seconds: float
    lints: str  # the findings of NVIDIA's synchronisation lints, and any other warning


def compile_module(
    module: Module, workdir: Path, emulator: Emulator | None = None, lines_of: Path | None = None
) -> Build:
    """With `lines_of`, a lasting file that holds the module's text, the machine code names that file's lines."""
    source = workdir.resolve() / f"{file_stem(module.name)}.py"
    source.write_text(module.text, encoding="utf-8")
    declarations = [
        {"dtype": ELEMENTS[argument.dtype].cutlass, "dims": argument.dims, "access": argument.access}
        for argument in module.interface.arguments.values()
    ]
    arguments = source.with_suffix(".arguments.json")
    arguments.write_text(json.dumps({"tensors": declarations, "scalars": module.interface.scalars}))
    command = [Path(__file__).with_name("trace.py"), arguments, lines_of or source]
    return compile_script(command, module.interface.arch, workdir, emulator, lineinfo=bool(lines_of))


def compile_script(
    command: Sequence[Path], arch: str, workdir: Path, emulator: Emulator | None = None, lineinfo: bool = False
) -> Build:
    """Run a Python script that ends in `trace.export`, and link what it wrote."""
    dsl_version()
    cc = shlex.split(c_compiler())
    workdir = workdir.resolve()
    start = time.monotonic()
    python = [sys.executable, "-P", "-Wdefault"]
    environment = _dsl_environment(arch) | ({"CUTE_DSL_LINEINFO": "1"} if lineinfo else {})
    lints = _run([*python, *command], workdir, f"the DSL failed on {command[-1].stem}", environment)
    seconds = time.monotonic() - start

    library, ptx, cubin = (workdir / f"kernel.{suffix}" for suffix in ("so", "ptx", "cubin"))
    toolchain = json.loads((workdir / "toolchain.json").read_text())
    image = emulator.link_inputs(ptx.read_text(), workdir) if emulator else []
    entry = [str(Path(__file__).with_name("entry.c")), *(f"-I{folder}" for folder in toolchain["headers"])]
    # cudart stays out of the link: the loader supplies the copy that torch brings.
    link = [*cc, "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", "kernel.so", "kernel.o", *entry, *image]
    _run([*link, toolchain["archive"]], workdir, f"the C compiler failed to link {command[-1].stem}", os.environ)
    return Build(library, ptx, cubin, toolchain["cuda"], *registers_and_spills(cubin), seconds, _findings(lints))


def installed_dsl() -> str | None:
    return installed_version(DSL_PACKAGE)


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def dsl_version() -> str:
    install = f"run `pip install '{DSL_PACKAGE}[cu13]==4.9.0'`"
    if (version := installed_dsl()) is None:
        raise KernelError(f"compiling a kernel needs the CuTe DSL, which is not installed: {install}, {_OR_A_BUNDLE}")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_DSL:
        raise KernelError(
            f"the CuTe DSL {version} is too old to compile fmhagen's kernels. If another package pins it, as vLLM "
            "does, run `fmhagen compile` in an environment of its own and point FMHAGEN_BUNDLE at the result. "
            f"Otherwise {install}"
        )
    return version


def driver_major() -> int:
    """The newest CUDA that this host's driver runs, or 0 if it has none. The DSL compiles for none newer."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def c_compiler() -> str:
    """Its command, quoted as for a shell. CC may hold a name, a path, or either with arguments."""
    setting = os.environ.get("CC", "").strip()
    commands = [[setting]]
    with contextlib.suppress(ValueError):  # an open quote
        commands += filter(None, [shlex.split(setting)])
    for program, *arguments in [*commands, ["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(os.path.expanduser(program)):  # noqa: PTH111  # Path would drop a leading ./
            return shlex.join([str(Path(found).absolute()), *arguments])
    lack = f"CC is {setting}, which is no program, and PATH has no `cc`" if setting else "PATH has no `cc`"
    raise KernelError(f"linking a kernel needs a C compiler, and {lack}: install gcc or set CC, {_OR_A_BUNDLE}")


def _findings(output: str) -> str:
    """The lints' output without one remark on code size, which takes a warp role's persistent loop for unrolling."""
    return "\n".join(text for text in findings(output) if not text.startswith("warning[NvvmDiagHugeUnrolledLoop]"))


def _dsl_environment(arch: str) -> dict[str, str]:
    # The user's own DSL settings would change the kernel without changing its key.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
    ours = {"CUTE_DSL_ARCH": arch, "CUTE_DSL_COMPILER_OPT": "warnings{nvvm}", "CUTE_DSL_DISABLE_FILE_CACHING": "1"}
    return kept | ours | {"PYTHONPATH": _python_path()}


def _python_path() -> str:
    """Where we import from. Any name may be in use in the working folder or the program's, so those come last."""
    standard = [sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")]
    own = [Path(), Path(os.path.realpath(getattr(sys.modules["__main__"], "__file__", None) or "/")).parent]
    folders: dict[str, bool] = {}
    for entry in [*standard, *sys.path]:
        with contextlib.suppress(OSError, TypeError):  # as imports do, pass over what is gone or is no path
            folders[str(Path(entry).absolute())] = any(map(Path(entry).samefile, filter(os.path.isdir, own)))
    return os.pathsep.join(folder for folder in sorted(folders, key=folders.__getitem__) if os.pathsep not in folder)


def _run(command: Sequence[str | Path], workdir: Path, failure: str, environment: Mapping[str, str]) -> str:
    """Run a tool and return what it printed, without colours."""
    try:
        done = run_in(workdir, command, environment, TIME_LIMIT)
    except subprocess.TimeoutExpired:
        raise KernelError(f"{failure}: it did not finish in {TIME_LIMIT} s") from None
    output = re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr).strip()
    if done.returncode != 0:
        raise KernelError(f"{failure} in {workdir} (status {done.returncode}):\n{output}")
    return output.replace(f"{workdir}/", "")  # findings are kept, and the folder is not
