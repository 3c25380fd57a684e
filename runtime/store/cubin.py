"""What a compiled kernel asks of each thread, from the attributes in its cubin."""

import struct
from collections.abc import Iterator
from pathlib import Path

# The attributes that nvdisasm prints as EIATTR_REGCOUNT and EIATTR_FRAME_SIZE.
_REGISTERS = 0x2F
_FRAME_BYTES = 0x11
_HAS_PAYLOAD = 4


def registers_and_spills(cubin: Path) -> tuple[int, int]:
    """Registers at launch, and bytes of stack frame: spilled registers and any array that had to live in memory."""
    from elftools.elf.elffile import ELFFile  # a host that only loads bundles does without it

    with cubin.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".nv.info")
        attributes = list(_attributes(section.data() if section else b""))

    def largest(wanted: int) -> int:
        # The payload is a function's symbol, then the figure.
        return max(int.from_bytes(payload[4:8], "little") for kind, payload in attributes if kind == wanted)

    return largest(_REGISTERS), largest(_FRAME_BYTES)


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        form, kind, size = struct.unpack_from("<BBH", data)
        end = 4 + (size if form == _HAS_PAYLOAD else 0)
        yield kind, data[4:end]
        data = data[end:]
