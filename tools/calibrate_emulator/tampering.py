"""Changes to a right kernel's PTX, each of which must make it wrong under the emulator."""

import re
from collections.abc import Callable

_MMA = r"((?:@\S+ )?tcgen05\.mma\S+\s+\[[^]]*\], [^,]+, )([^,]+)([^;]*;)"


def shift_a_descriptor(ptx: str) -> str:
    """Start the B operand of one MMA 32 bytes late."""
    return _with_descriptor(ptx, "add.s64", 2)


def shift_tmem_stores(ptx: str) -> str:
    """Store to TMEM one column to the left."""
    store = r"(tcgen05\.st\S+\s+)\[([^]+]*)\]([^;]*;)"
    return re.sub(store, r"{ .reg .b32 shifted; sub.s32 shifted, \2, 1; \1[shifted]\3 }", ptx)


def swap_the_swizzle(ptx: str) -> str:
    """Tell one MMA that its B operand has the 64-byte swizzle in place of the 128-byte one."""
    return _with_descriptor(ptx, "xor.b64", 0b110 << 61)


def read_fp8_as_16_bits(ptx: str) -> str:
    return ptx.replace("kind::f8f6f4", "kind::f16")


def signal_the_leader_alone(ptx: str) -> str:
    return re.sub(r"(tcgen05\.commit\S+multicast\S+\s+\[[^]]*\]),[^;]*;", r"\1, 1;", ptx)


def shift_every_descriptor(ptx: str) -> str:
    """Read the B operand of every MMA 32 bytes from its place."""
    return re.sub(_MMA, r"{ .reg .b64 other; xor.b64 other, \2, 2; \1other\3 }", ptx)


def shift_the_copies(ptx: str) -> str:
    """Copy into TMEM from 32 bytes further on."""
    copy = r"((?:@\S+ )?tcgen05\.cp\S+\s+\[[^]]*\], )([^;]+);"
    return re.sub(copy, r"{ .reg .b64 other; xor.b64 other, \2, 2; \1other; }", ptx)


def swap_the_type(ptx: str) -> str:
    """Tell every MMA that its operands have the other FP8 type."""
    mma = r"((?:@\S+ )?tcgen05\.mma\S+\s+\[[^]]*\], [^,]+, [^,]+, )([^,]+)([^;]*;)"
    return re.sub(mma, r"{ .reg .b32 other; xor.b32 other, \2, 0x480; \1other\3 }", ptx)


def _with_descriptor(ptx: str, operation: str, operand: int) -> str:
    """Changes the last MMA in the text. The first may work on scores that are all masked."""
    *_, mma = re.finditer(_MMA, ptx)
    changed = f"{{ .reg .b64 other; {operation} other, {mma[2]}, {operand:#x}; {mma[1]}other{mma[3]} }}"
    return ptx[: mma.start()] + changed + ptx[mma.end() :]


TAMPERINGS: dict[str, tuple[Callable[[str], str], ...]] = {
    "fa4_d128": (shift_a_descriptor, shift_tmem_stores, swap_the_swizzle),
    "fa4_pair": (signal_the_leader_alone,),
    "fa4_latent": (shift_the_copies,),
    "ffpa_d512": (shift_every_descriptor,),
    "fa4_e4m3_d128": (shift_a_descriptor, shift_tmem_stores, swap_the_swizzle, swap_the_type, read_fp8_as_16_bits),
    "fa4_e4m3_latent": (shift_the_copies,),
    "fa4_e4m3_pair": (shift_every_descriptor,),
}
