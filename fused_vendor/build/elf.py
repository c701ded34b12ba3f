"""Tells a whole library from a damaged one without loading it: the loader dies of SIGBUS on a short file."""

import os
import struct
from pathlib import Path

# Only the fields that are used, of a 64-bit little-endian ELF file.
_MAGIC = b"\x7fELF\x02\x01"
_FILE_HEADER = struct.Struct("<6s34xQ12xHH")  # magic, the section table's offset and length, names' index
_SECTION_HEADER = struct.Struct("<4xI16xQQ24x")  # type, offset, size
_STRING_TABLE, _TAKES_NO_SPACE = 3, 8


def is_whole(library: Path) -> bool:
    """Whether the file holds every section that it lists. It reads only the headers, about 2 KiB."""
    if not os.path.isfile(library):
        return False
    try:
        with library.open("rb") as stream:
            length = os.fstat(stream.fileno()).st_size
            magic, table, count, names = _FILE_HEADER.unpack(stream.read(_FILE_HEADER.size))
            if magic != _MAGIC or names >= count or table + count * _SECTION_HEADER.size > length:
                return False
            stream.seek(table)
            sections = list(_SECTION_HEADER.iter_unpack(stream.read(count * _SECTION_HEADER.size)))
            # An interrupted copy can have its full length and end in zeros, which is where this entry lies.
            return sections[names][0] == _STRING_TABLE and all(
                offset + size <= length for kind, offset, size in sections if kind != _TAKES_NO_SPACE
            )
    except (OSError, struct.error):
        return False
