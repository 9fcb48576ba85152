"""Decoding one DICOM frame, by transfer syntax (PS3.5, section 8.2)."""

import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import imagecodecs
import numpy as np
from pydicom import Dataset, uid

from thyroscope.slides.formats.compression import check_end_marker, convert_ycbcr, decode_jpeg, decode_jpeg_2000
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.limits import check_decoded_size
from thyroscope.slides.protocol import Samples

NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_ENCAPSULATED_UNCOMPRESSED = "1.2.840.10008.1.2.1.98"
_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_JPEG_XL_LOSSLESS, _JPEG_XL_RECOMPRESSION, _JPEG_XL = (f"1.2.840.10008.1.2.4.{index}" for index in (110, 111, 112))
_PHOTOMETRICS = ("MONOCHROME1", "MONOCHROME2", "RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT", "XYB")
# The frame header of extended JPEG, lossless JPEG or JPEG-LS: length, precision, height and width.
_START_OF_FRAME = re.compile(rb"\xff[\xc0\xc1\xc3\xf7]\0..(....)", re.DOTALL)


@dataclass(frozen=True)
class FrameFormat:
    """The encoding of an instance's frames. `shape` is (height, width, samples per pixel)."""

    syntax: str
    photometric: str
    shape: tuple[int, int, int]
    bits_allocated: int
    bits_stored: int
    is_planar: bool

    @classmethod
    def from_header(cls, path: Path, header: Dataset) -> Self:
        """Read the format from `header`. Raise `FileError`, naming `path`, if it is unsupported."""
        syntax = uid.UID(header.file_meta.TransferSyntaxUID)
        photometric = header.PhotometricInterpretation
        if syntax not in _DECODERS:
            raise create_unsupported_error(path, f"DICOM transfer syntax {syntax.name}")
        if photometric not in _PHOTOMETRICS:
            raise create_unsupported_error(path, f"DICOM photometric interpretation {photometric}")
        bits = header.BitsAllocated
        is_signed = header.get("PixelRepresentation")
        if bits not in (8, 16) or is_signed:
            raise create_unsupported_error(path, f"DICOM with {'signed ' if is_signed else ''}{bits}-bit samples")
        shape = header.Rows, header.Columns, header.SamplesPerPixel
        return cls(
            syntax=syntax,
            photometric=photometric,
            shape=shape,
            bits_allocated=bits,
            bits_stored=header.BitsStored,
            is_planar=bool(header.get("PlanarConfiguration")),
        )

    @property
    def dtype(self) -> str:
        return f"<u{self.bits_allocated // 8}"

    @property
    def native_byte_count(self) -> int:
        height, width, sample_count = self.shape
        return height * width * (2 if self.photometric == "YBR_FULL_422" else sample_count) * self.bits_allocated // 8

    @property
    def is_ycbcr(self) -> bool:
        return self.photometric.startswith("YBR_FULL")

    def decode_frame(self, data: bytes) -> Samples:
        """Return RGB or grayscale samples, with 0 as black."""
        samples: Samples = np.atleast_3d(_DECODERS[self.syntax](data, self))
        if self.photometric == "MONOCHROME1":
            samples = np.invert(samples) & samples.dtype.type(2**self.bits_stored - 1)
        return samples


def _convert_to_rgb(samples: Samples, frame_format: FrameFormat) -> Samples:
    return convert_ycbcr(samples, frame_format.bits_stored) if frame_format.is_ycbcr else samples


def _decode_native(data: bytes, frame_format: FrameFormat) -> Samples:
    height, width, sample_count = frame_format.shape
    samples: Samples = np.frombuffer(data[: frame_format.native_byte_count], frame_format.dtype)
    if frame_format.photometric == "YBR_FULL_422":
        # Each pair of pixels is stored as Y, Y, Cb, Cr.
        samples = samples.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]]
    elif frame_format.is_planar:
        samples = samples.reshape(sample_count, height * width).T
    return _convert_to_rgb(samples.reshape(frame_format.shape), frame_format)


def _decode_deflate(data: bytes, frame_format: FrameFormat) -> Samples:
    return _decode_native(
        zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, frame_format.native_byte_count), frame_format
    )


def _decode_rle(data: bytes, frame_format: FrameFormat) -> Samples:
    samples = np.frombuffer(imagecodecs.dicomrle_decode(data, frame_format.dtype), frame_format.dtype)
    # RLE segments are always planar, regardless of PlanarConfiguration, and may be padded to an even length.
    height, width, sample_count = frame_format.shape
    return _convert_to_rgb(
        samples.reshape(sample_count, -1)[:, : height * width].T.reshape(frame_format.shape), frame_format
    )


def _check_jpeg(data: bytes) -> None:
    """Raise `ValueError` if `data` is truncated, lacks a frame header or declares an excessive size."""
    check_end_marker(data)
    if not (match := _START_OF_FRAME.search(data)):
        raise ValueError("it has no JPEG frame header")
    check_decoded_size(*struct.unpack(">HH", match[1]))


def _decode_lossy_jpeg(data: bytes, frame_format: FrameFormat) -> Samples:
    if frame_format.bits_allocated == 8:
        return decode_jpeg(data, frame_format.shape[2], is_rgb=frame_format.photometric == "RGB")
    _check_jpeg(data)
    return np.asarray(imagecodecs.jpeg8_decode(data))


def _decode_lossless_jpeg(data: bytes, frame_format: FrameFormat) -> Samples:
    _check_jpeg(data)
    # With equal color spaces the decoder returns the components as stored, regardless of the JPEG markers.
    color_space = "RGB" if frame_format.shape[2] == 3 else None
    return _convert_to_rgb(
        np.asarray(imagecodecs.jpeg8_decode(data, colorspace=color_space, outcolorspace=color_space)), frame_format
    )


def _decode_jpeg_ls(data: bytes, frame_format: FrameFormat) -> Samples:
    _check_jpeg(data)
    samples = np.asarray(imagecodecs.jpegls_decode(data))
    is_planar = samples.ndim == 3 and samples.shape != frame_format.shape
    return _convert_to_rgb(np.moveaxis(samples, 0, 2) if is_planar else samples, frame_format)


def _decode_jpeg_2000(data: bytes, frame_format: FrameFormat) -> Samples:
    return decode_jpeg_2000(data, frame_format.is_ycbcr)


def _decode_jpeg_xl(data: bytes, frame_format: FrameFormat) -> Samples:
    samples = np.asarray(imagecodecs.jpegxl_decode(data))
    # The decoder converts a recompressed JPEG to RGB itself.
    return _convert_to_rgb(samples, frame_format) if frame_format.syntax == _JPEG_XL_LOSSLESS else samples


_DECODERS: dict[str, Callable[[bytes, FrameFormat], Samples]] = {
    **dict.fromkeys((*NATIVE_SYNTAXES, _ENCAPSULATED_UNCOMPRESSED), _decode_native),
    _DEFLATED_FRAMES: _decode_deflate,
    uid.RLELossless: _decode_rle,
    **dict.fromkeys((uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit), _decode_lossy_jpeg),
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), _decode_lossless_jpeg),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, _decode_jpeg_ls),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, _decode_jpeg_2000),
    **dict.fromkeys((_JPEG_XL_LOSSLESS, _JPEG_XL_RECOMPRESSION, _JPEG_XL), _decode_jpeg_xl),
}
