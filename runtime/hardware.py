"""The architectures and element types that a module may name. The compiler's own tables have the same keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    capability: tuple[int, int]  # of the GPUs that run it. An `a` architecture runs on no other, earlier or later
    cards: str
    emulated_on: str | None = None


@dataclass(frozen=True)
class Element:
    torch: str  # its name in each library
    cutlass: str


ARCHITECTURES = {
    "sm_90a": Architecture((9, 0), "Hopper (H100, H200)"),
    "sm_100a": Architecture((10, 0), "data-centre Blackwell (B200)", emulated_on="sm_90a"),
    "sm_103a": Architecture((10, 3), "Blackwell Ultra (B300)", emulated_on="sm_90a"),
}
ELEMENTS = {
    "bf16": Element("bfloat16", "BFloat16"),
    "fp16": Element("float16", "Float16"),
    "e4m3": Element("float8_e4m3fn", "Float8E4M3FN"),
    "e5m2": Element("float8_e5m2", "Float8E5M2"),
    "fp32": Element("float32", "Float32"),
    "bool": Element("bool", "Boolean"),
    "int32": Element("int32", "Int32"),
    "int64": Element("int64", "Int64"),
}
FP8 = ("e4m3", "e5m2")


def architecture_with(capability: tuple[int, int]) -> str | None:
    return next((name for name, each in ARCHITECTURES.items() if each.capability == capability), None)
