"""One DICOM file: the position of each frame in the file and on the slide."""

import mmap
import re
import struct
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.filereader import read_dataset, read_partial

from thyroscope.slides.formats.dicom.codecs import NATIVE_SYNTAXES, FrameFormat
from thyroscope.slides.formats.dicom.series import PER_FRAME_GROUPS
from thyroscope.slides.formats.shared_file import SharedFile, create_truncated_error
from thyroscope.slides.protocol import Samples

_PIXEL_DATA = 0x7FE00010
_ITEM_TAG = b"\xfe\xff\x00\xe0"
_ITEM_HEADER_SIZE = 8
_SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"
_TAIL_SIZE = 2**16
# The extended offset table or the pixel data, with explicit VR.
_PIXEL_GROUP_START = re.compile(rb"\xe0\x7f(?:\x01\0OV|\x10\0O[BW])\0\0")
# The first bytes of a JPEG, JPEG-LS, JPEG 2000 or JPEG XL frame.
_FRAME_SIGNATURES = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\xff\x0a", b"\0\0\0\x0cjP  ", b"\0\0\0\x0cJXL ")
_ROW_POSITION = (0x0048, 0x021F, b"SL")
_COLUMN_POSITION = (0x0048, 0x021E, b"SL")
_Z_OFFSET = (0x0040, 0x074A, b"DS")
_OPTICAL_PATH = (0x0048, 0x0106, b"SH")


class FramePosition(NamedTuple):
    """A frame's position. `y` and `x` are zero-based pixel coordinates in its level."""

    y: int
    x: int
    z: float
    optical_path: bytes


class _FileLayout(NamedTuple):
    frame_groups_offset: int
    pixel_data_offset: int
    extended_offset_table: bytes


class Instance:
    """One DICOM file of a slide, with lazily parsed frame offsets and positions."""

    def __init__(self, file: SharedFile, header: Dataset) -> None:
        self.file = file
        self.header = header
        self.format = FrameFormat.from_header(file.path, header)
        self.shape: tuple[int, int] = header.TotalPixelMatrixRows, header.TotalPixelMatrixColumns
        self.frame_count = int(header.get("NumberOfFrames", 1))
        self._is_implicit = self.format.syntax == uid.ImplicitVRLittleEndian
        self._is_native = self.format.syntax in NATIVE_SYNTAXES

    def check_complete(self) -> None:
        """Raise `FileError` if the pixel data is truncated."""
        if self._is_native:
            self.file.check_size(self._layout.pixel_data_offset + self.frame_count * self.format.native_byte_count)
            return
        tail_size = min(_TAIL_SIZE, self.file.size)
        if _SEQUENCE_DELIMITER not in self.file.read(self.file.size - tail_size, tail_size):
            raise create_truncated_error(self.file.path)

    def decode_frame(self, index: int) -> Samples | None:
        """Return the samples of frame `index`, or None if the frame is empty."""
        if self._is_native:
            byte_count = self.format.native_byte_count
            data = self.file.read(self._layout.pixel_data_offset + index * byte_count, byte_count)
        else:
            data = self._read_fragments(index)
        return self.format.decode_frame(data) if data else None

    @cached_property
    def spacing(self) -> tuple[float, float] | None:
        """The pixel size in y and x, in µm, or None if it is missing or invalid."""
        try:
            y, x = self.header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
            spacing = round(1000 * float(y), 9), round(1000 * float(x), 9)
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return spacing if min(spacing) > 0 else None

    @cached_property
    def z_offset(self) -> float:
        """The lowest Z offset of the frames, or else that of the pixel matrix origin."""
        origin = (self.header.get("TotalPixelMatrixOriginSequence") or [{}])[0]
        frame_offset = min((position.z for position in self.positions), default=0)
        return frame_offset or float(origin.get("ZOffsetInSlideCoordinateSystem") or 0)

    @cached_property
    def positions(self) -> list[FramePosition]:
        """The position of each frame, or an empty list if the frame order implies the positions.

        The values are found by their encoded tags, as pydicom takes up to a minute to parse a large level's sequence.
        """
        organization = self.header.get("DimensionOrganizationType")
        if organization == "TILED_FULL":
            return []
        start, end, _ = self._layout
        data = self.file.read(start, end - start)
        rows, columns, z_offsets, paths = (
            self._find_values(data, *element) for element in (_ROW_POSITION, _COLUMN_POSITION, _Z_OFFSET, _OPTICAL_PATH)
        )
        if not rows and (organization != "TILED_SPARSE" or self.frame_count == 1):
            return []
        defaults = [b""] * len(rows)
        if any(len(values) != self.frame_count for values in (rows, columns, z_offsets or defaults, paths or defaults)):
            raise ValueError(f"it does not record a position for each of its {self.frame_count} frames")
        return [
            FramePosition(
                y=struct.unpack("<i", y)[0] - 1,
                x=struct.unpack("<i", x)[0] - 1,
                z=float(z.strip(b" \0") or 0),
                optical_path=path,
            )
            for y, x, z, path in zip(rows, columns, z_offsets or defaults, paths or defaults, strict=True)
        ]

    def _find_values(self, data: bytes, group: int, element: int, value_representation: bytes) -> list[bytes]:
        """Return the raw value of every occurrence in `data` of the tag (`group`, `element`)."""
        length = rb"(.)\0\0\0" if self._is_implicit else value_representation + rb"(.)\0"
        matches = re.finditer(re.escape(struct.pack("<HH", group, element)) + length, data, re.DOTALL)
        return [data[match.end() : match.end() + match[1][0]] for match in matches]

    @cached_property
    def _layout(self) -> _FileLayout:
        """The file offsets of the per-frame groups and of the pixel data's value, and the extended offset table."""
        with self.file.path.open("rb") as file:
            read_partial(file, lambda tag, *_: tag >= PER_FRAME_GROUPS)
            start = file.tell()
            if not self._is_implicit:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    file.seek(match.start() if (match := _PIXEL_GROUP_START.search(content, start)) else start)
            elements = read_dataset(file, self._is_implicit, True, stop_when=lambda tag, *_: tag >= _PIXEL_DATA)
            return _FileLayout(
                frame_groups_offset=start,
                pixel_data_offset=file.tell() + (8 if self._is_implicit else 12),
                extended_offset_table=elements.get("ExtendedOffsetTable") or b"",
            )

    @cached_property
    def _frame_offsets(self) -> list[int]:
        """The file offset of each frame's first fragment (PS3.5, section A.4)."""
        _, pixel_offset, extended_table = self._layout
        with self.file.path.open("rb") as file:
            file.seek(pixel_offset)
            table = parse_basic_offsets(file) or np.frombuffer(extended_table, "<u8").tolist()
            first_offset = file.tell()
            offsets = [first_offset + offset for offset in table] if table else parse_fragments(file)[1]
        if len(offsets) > self.frame_count and not table:
            # Without a table, only the codec's signature shows which fragments start a frame.
            offsets = [
                offset
                for offset in offsets[: 1 if self.frame_count == 1 else None]
                if self.file.read(offset + _ITEM_HEADER_SIZE, 8).startswith(_FRAME_SIGNATURES)
            ]
        if len(offsets) != self.frame_count:
            raise ValueError(f"the file has {len(offsets)} frames, and NumberOfFrames is {self.frame_count}")
        return offsets

    @cached_property
    def _frame_offset_set(self) -> frozenset[int]:
        return frozenset(self._frame_offsets)

    def _read_fragments(self, frame_index: int) -> bytes:
        """Return the concatenated fragments of the encapsulated frame `frame_index`."""
        offset = self._frame_offsets[frame_index]
        fragments = list[bytes]()
        while not fragments or offset not in self._frame_offset_set:
            tag, size = struct.unpack("<4sI", self.file.read(offset, _ITEM_HEADER_SIZE))
            if tag != _ITEM_TAG:
                break
            fragments.append(self.file.read(offset + _ITEM_HEADER_SIZE, size))
            offset += _ITEM_HEADER_SIZE + size
        if not fragments:
            raise ValueError("its frame has no item tag")
        return b"".join(fragments)
