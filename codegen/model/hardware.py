"""The architectures and element types, with their limits from the CUDA programming guide and the PTX ISA."""

from dataclasses import dataclass

from ..spec.schema import FP8, Arch, DType
from .allocator import Memory

WARP = 32
WARPGROUP_WARPS = 4
REGISTERS = 65536  # an SM's, in 32-bit words
REGISTER_STEP = 8  # setmaxnreg takes multiples of this

SMEM = Memory("SMEM", "bytes", 227 * 1024)  # what one CTA may ask for, on every architecture here
TMEM = Memory("TMEM", "columns", 512)
TMEM_LANES = 128
TMEM_ALIGN = 32  # columns; the unit of allocation

MBARRIER_BYTES = 8
MMA_MAX_N = 256
SWIZZLE_ALIGN = 1024  # bytes after which the 128-byte swizzle repeats


@dataclass(frozen=True)
class Element:
    """A type of Q, K and V."""

    bytes: int
    dsl: str  # its name in `cutlass`
    headroom: float  # the powers of two by which P may pass 1, with room left for a tile's sum
    has_narrow_range: bool = False  # so that real values come close to its largest

    @property
    def mma_depth(self) -> int:
        return 32 // self.bytes

    @property
    def swizzle_columns(self) -> int:
        """How many make a row of the 128-byte swizzle."""
        return 128 // self.bytes


@dataclass(frozen=True)
class Rates:
    """What one SM can do in a cycle."""

    flops: int
    dram_bytes: int  # its share of the card's bandwidth
    exponentials: int = 16
    smem_bytes: int = 128
    l2_bytes: int = 64


@dataclass(frozen=True)
class Architecture:
    mma: str  # the DSL's module for its tensor cores
    mma_rows: int
    rates: Rates


ELEMENTS: dict[DType, Element] = {
    "bf16": Element(2, "BFloat16", headroom=32.0),
    "fp16": Element(2, "Float16", headroom=8.0, has_narrow_range=True),
}
FP8_ELEMENTS: dict[FP8, Element] = {  # P is e4m3 only under an exact maximum, so there is no headroom
    "e4m3": Element(1, "Float8E4M3FN", headroom=0.0),
    "e5m2": Element(1, "Float8E5M2", headroom=0.0),
}
ARCHITECTURES: dict[Arch, Architecture] = {
    "sm_90a": Architecture("warpgroup", 64, Rates(flops=4096, dram_bytes=14)),
    "sm_100a": Architecture("tcgen05", 128, Rates(flops=8192, dram_bytes=28)),
    "sm_103a": Architecture("tcgen05", 128, Rates(flops=8192, dram_bytes=28, exponentials=32)),
}
