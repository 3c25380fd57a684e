"""The script that a child process runs to compile one module: `trace.py MODULE.py`.

The DSL takes its target from the environment when it is imported, and a compiler fault can end its process, so it gets
a process of its own. This file imports nothing of fmhagen.
"""

import importlib.util
import json
import platform
import sys
from pathlib import Path
from typing import Any

import cutlass
from cutlass import cute

TMA_ALIGNMENT = 16  # bytes


def fake_arguments(interface: dict[str, Any]) -> list[Any]:
    """Stand-ins for FmhaKernel's arguments, with everything dynamic but the head dims."""
    batch, batch_kv, batch_split, seq_q, seq_k, heads_q, heads_kv = (cute.sym_int32() for _ in range(7))
    dtype = {"bf16": cutlass.BFloat16, "fp16": cutlass.Float16}[interface["dtype"]]
    qk, v = interface["head_dim_qk"], interface["head_dim_v"]

    def stand_in(name: str) -> Any:
        match name:
            case "q":
                return operand(dtype, batch, seq_q, heads_q, qk)
            case "k" | "v":
                return operand(dtype, batch_kv, seq_k, heads_kv, qk if name == "k" else v)
            case "out":
                return operand(
                    cutlass.Float32 if "row_sum" in interface["tensors"] else dtype, batch, seq_q, heads_q, v
                )
            case "splits":
                return operand(cutlass.Float32, batch_split, seq_q, heads_q, v + 8)  # Interface.split_width
            case "lse" | "row_max" | "row_sum":
                return array(cutlass.Float32, batch, heads_q, seq_q)
            case "cu_seqlens_q" | "cu_seqlens_k" | "seqlens_k":
                return array(cutlass.Int32, cute.sym_int32())
            case "page_table":
                return array(cutlass.Int32, cute.sym_int32(), cute.sym_int32())
            case "order":
                return cute.runtime.make_fake_tensor(cutlass.Int32, (cute.sym_int32(), 2), (2, 1), assumed_align=16)
        return array(cutlass.Float32, heads_q)  # sinks and parameters

    return [*map(stand_in, interface["tensors"]), cutlass.Float32(1), cutlass.Int32(1), current_stream()]


def operand(dtype: Any, *shape: Any) -> Any:
    """A tensor that TMA can address."""
    strides = (cute.sym_int64(divisibility=TMA_ALIGNMENT * 8 // dtype.width) for _ in shape[1:])
    return cute.runtime.make_fake_tensor(dtype, shape, (*strides, 1), assumed_align=TMA_ALIGNMENT)


def array(dtype: Any, *shape: Any) -> Any:
    """A tensor whose last stride is 1."""
    return cute.runtime.make_fake_tensor(dtype, shape, (*(cute.sym_int64() for _ in shape[1:]), 1))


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
    assert spec is not None and spec.loader is not None
    sys.modules["fmha"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would spend seconds importing it, for nothing
    generated = import_file(sys.argv[1])
    export(generated.FmhaKernel(), fake_arguments(generated.INTERFACE))
