"""The tree of numbered records in which a .vsi file describes its images.

Olympus publishes no specification. The layout and the numbers are those that Bio-Formats and OpenReadout found.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

SET_MAGIC = b"\x18\x00IS"
ROOT_OFFSET = 8
_HAS_INDEX = 0x08000000
_IS_INLINE = 0x40000000
_COUNT_MASK = 0x0FFFFFFF


@dataclass(frozen=True)
class Record:
    """A value or a set of child records, at offset `start` in `data`. `index` distinguishes records with one `tag`."""

    data: bytes
    start: int = ROOT_OFFSET
    size: int = 0
    tag: int = 0
    index: int = 0

    def find_all(self, *tags: int) -> list["Record"]:
        """Return the descendants reached by following the path `tags`."""
        records = [self]
        for tag in tags:
            records = [child for record in records for child in record._iterate_children() if child.tag == tag]
        return records

    def read_numbers(self, type_code: str, *tags: int) -> tuple[float, ...]:
        """Return the values of the first record at the path `tags`, or (). `type_code` is a `struct` format."""
        return tuple(value for (value,) in struct.iter_unpack(f"<{type_code}", self._read_bytes(tags)))

    def read_integers(self, *tags: int) -> tuple[int, ...]:
        return tuple(map(int, self.read_numbers("i", *tags)))

    def read_text(self, *tags: int) -> str:
        return self._read_bytes(tags).decode("utf-16-le", "replace").rstrip("\0")

    def _read_bytes(self, tags: tuple[int, ...]) -> bytes:
        return next((self.data[record.start : record.start + record.size] for record in self.find_all(*tags)), b"")

    def _iterate_children(self) -> Iterator["Record"]:
        if not self.data.startswith(SET_MAGIC, self.start):
            return
        offset, count = struct.unpack_from("<QI", self.data, self.start + 8)
        visited_offsets = set()
        for _ in range(count & _COUNT_MASK):
            if not offset or offset in visited_offsets:
                raise ValueError("its chain of records is broken")
            visited_offsets.add(offset)
            record_start = self.start + offset
            flags, tag, offset, size = struct.unpack_from("<4I", self.data, record_start)
            (index,) = struct.unpack_from("<I", self.data, record_start + 16) if flags & _HAS_INDEX else (0,)
            if flags & _IS_INLINE:
                yield Record(self.data, start=record_start + 12, size=4, tag=tag, index=index)
            else:
                yield Record(
                    self.data, start=record_start + (20 if flags & _HAS_INDEX else 16), size=size, tag=tag, index=index
                )
