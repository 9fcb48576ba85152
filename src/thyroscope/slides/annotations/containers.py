"""Recognizing annotation files, and extracting their documents from gzip and ZIP archives."""

import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Generator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import IO

from thyroscope.errors import FileError
from thyroscope.slides.limits import MAX_ANNOTATION_BYTES
from thyroscope.storage import wrap_os_errors

# A compound suffix precedes its last component, so that the first match is the longest.
GEOJSON_SUFFIXES = (".geojson", ".geojson.gz", ".geojson.zip", ".json", ".json.gz", ".json.zip", ".gz", ".zip")
XML_SUFFIXES = (".xml", ".annotations")

_HEADER_BYTES = 2**16
_GZIP_SIGNATURE = b"\x1f\x8b"
_ZIP_SIGNATURE = b"PK"
_XML_ROOT = re.compile(rb"<(ASAP_)?Annotations[\s/>]")
_GEOJSON_TYPE = re.compile(
    rb'"type"\s*:\s*"(Feature|(Feature|Geometry)Collection|(Multi)?(Point|LineString|Polygon))"|"geometry"\s*:\s*\{'
)
# zipfile raises RuntimeError for an encrypted member and for an unsupported compression method.
_ARCHIVE_ERRORS = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


def split_suffix(file_name: str) -> tuple[str, str]:
    """Return the stem and the lower-case annotation suffix, which is empty for any other file."""
    suffix = next((suffix for suffix in (*GEOJSON_SUFFIXES, *XML_SUFFIXES) if file_name.lower().endswith(suffix)), "")
    return file_name[: len(file_name) - len(suffix)], suffix


def is_annotation_file(path: Path) -> bool:
    """Return whether `path` holds annotations. Scanners also write XML, JSON and archives, so those are inspected."""
    suffix = split_suffix(path.name)[1]
    if not suffix or path.is_dir():
        return False
    if suffix.startswith(".geojson") or suffix == ".annotations":
        return True
    with wrap_os_errors(path), closing(_open_documents(path)) as documents:
        try:
            return any(_has_annotation_header(name, stream.read(_HEADER_BYTES)) for name, stream in documents)
        except _ARCHIVE_ERRORS:
            return False


def read_documents(path: Path) -> list[tuple[str, bytes]]:
    """Return the name and decompressed content of each annotation document in `path`."""
    documents = []
    remaining_bytes = MAX_ANNOTATION_BYTES
    with wrap_os_errors(path), closing(_open_documents(path)) as streams:
        try:
            for name, stream in streams:
                content = stream.read(remaining_bytes + 1)
                if (remaining_bytes := remaining_bytes - len(content)) < 0:
                    raise FileError(
                        f"{path} exceeds the limit of {MAX_ANNOTATION_BYTES:,} bytes, uncompressed. "
                        "If it is not damaged, split it."
                    )
                if name == path.name or _has_annotation_header(name, content[:_HEADER_BYTES]):
                    documents.append((name, content))
        except _ARCHIVE_ERRORS as error:
            raise FileError(f"{path} cannot be decompressed ({error}). Copy or export it again.") from error
    if not documents:
        raise FileError(f"{path} contains no GeoJSON file. In QuPath, use File > Export objects as GeoJSON.")
    return documents


def _has_annotation_header(name: str, header: bytes) -> bool:
    suffix = split_suffix(name)[1]
    pattern = _XML_ROOT if suffix in XML_SUFFIXES else _GEOJSON_TYPE
    return suffix.startswith(".geojson") or bool(pattern.search(header.replace(b"\0", b"")))


def _open_documents(path: Path) -> Generator[tuple[str, IO[bytes] | gzip.GzipFile]]:
    """Yield the name and a decompressing stream of the file, or of each JSON member if it is a ZIP archive."""
    with path.open("rb") as file:
        if _peek_signature(file) != _ZIP_SIGNATURE:
            yield path.name, _open_decompressed(file)
            return
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                name = PurePosixPath(member.filename).name
                # macOS adds a "._<name>" metadata member for each file.
                if "json" in split_suffix(name)[1] and not name.startswith("._") and not member.is_dir():
                    with archive.open(member) as stream:
                        yield name, _open_decompressed(stream)


def _open_decompressed(stream: IO[bytes]) -> IO[bytes] | gzip.GzipFile:
    return gzip.GzipFile(fileobj=stream, mode="rb") if _peek_signature(stream) == _GZIP_SIGNATURE else stream


def _peek_signature(stream: IO[bytes]) -> bytes:
    signature = stream.read(2)
    stream.seek(0)
    return signature
