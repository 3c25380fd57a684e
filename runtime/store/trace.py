"""The script that a child process runs to compile one module: `trace.py ARGUMENTS.json MODULE.py`.

The DSL takes its target from the environment when it is imported, and a compiler fault can end its process, so it gets
a process of its own. This file imports nothing of fmhagen.
"""

import collections
import importlib.util
import json
import platform
import sys
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

TMA_ALIGNMENT = 16  # bytes


def fake_arguments(tensors: list[dict[str, Any]], scalars: list[str]) -> list[Any]:
    """Stand-ins for FmhaKernel's arguments, in which each named dimension is one symbol."""
    symbols: dict[Any, Any] = collections.defaultdict(cute.sym_int32)

    def stand_in(dtype: str, dims: list[Any], access: str) -> Any:
        # The batch of 1 that packed tensors have is a symbol too, as kernels are written for any batch.
        shape = [dim if isinstance(dim, int) and dim != 1 else symbols[dim] for dim in dims]
        return {"tma": operand, "rows": array, "whole": compact}[access](getattr(cutlass, dtype), *shape)

    numbers = (cutlass.Float32(1) if name == "scale" else cutlass.Int32(1) for name in scalars)
    return [*(stand_in(**each) for each in tensors), *numbers, current_stream()]


def operand(dtype: Any, *shape: Any) -> Any:
    """A tensor that TMA can address."""
    strides = (cute.sym_int64(divisibility=TMA_ALIGNMENT * 8 // dtype.width) for _ in shape[1:])
    return cute.runtime.make_fake_tensor(dtype, shape, (*strides, 1), assumed_align=TMA_ALIGNMENT)


def array(dtype: Any, *shape: Any) -> Any:
    """A tensor whose last stride is 1."""
    return cute.runtime.make_fake_tensor(dtype, shape, (*(cute.sym_int64() for _ in shape[1:]), 1))


def compact(dtype: Any, *shape: Any) -> Any:
    order = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=TMA_ALIGNMENT)


def current_stream() -> Any:
    """A stream argument that callers leave out: tvm-ffi fills in torch's current stream."""
    return cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)


def export(function: Any, arguments: list[Any]) -> None:
    """Compile `function`, and write kernel.o, kernel.ptx, kernel.cubin and toolchain.json into the working folder."""
    import tvm_ffi.libinfo  # only now that torch is kept out

    options = "--enable-tvm-ffi --divmod-semantics=legacy --keep-ptx --keep-cubin"
    compiled = cute.compile(function, *arguments, options=options)
    write_object(compiled, "kernel.o")
    Path("kernel.ptx").write_text(compiled.__ptx__.rstrip("\0"))
    Path("kernel.cubin").write_bytes(compiled.__cubin__)
    cuda = f"{cutlass.CUDA_VERSION.major}.{cutlass.CUDA_VERSION.minor}"
    toolchain = {"cuda": cuda, "archive": str(runtime_archive()), "headers": tvm_ffi.libinfo.include_paths()}
    Path("toolchain.json").write_text(json.dumps(toolchain))


def write_object(compiled: Any, path: str) -> None:
    # By default the host code is tuned to this very processor, but a bundle travels.
    compiled.export_to_c(path, "kernel", host_cpu="x86-64" if platform.machine() == "x86_64" else "generic")


def runtime_archive() -> Path:
    """The DSL's launch code, which every exported object is linked with."""
    flavour = f"cu{cutlass.CUDA_VERSION.major}"
    return Path(cutlass.__file__).parents[2] / flavour / "lib" / "libcuda_dialect_runtime_static.a"


def import_file(path: str) -> Any:
    spec = importlib.util.spec_from_file_location("fmha", path)
    assert spec is not None
    sys.modules["fmha"] = module = importlib.util.module_from_spec(spec)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))  # never cached bytecode
    return module


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would spend seconds importing it, for nothing
    export(import_file(sys.argv[2]).FmhaKernel(), fake_arguments(**json.loads(Path(sys.argv[1]).read_text())))
