"""Grouping the DICOM files of a directory into slides, by SeriesInstanceUID."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

DAMAGED_SERIES = ""
"""The series UID assigned to a file whose header is unreadable."""
PER_FRAME_GROUPS = 0x52009230


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132).endswith(b"DICM")


def read_header(path: Path) -> Dataset:
    """Read the elements before the per-frame functional groups, which can take a minute to parse."""
    with path.open("rb") as file:
        return read_partial(file, lambda tag, *_: tag >= PER_FRAME_GROUPS)


def find_series(directory: Path) -> dict[str, list[Path]]:
    """Return the whole-slide files in `directory` by series UID, with unreadable files under `DAMAGED_SERIES`."""
    series = defaultdict(list)
    for path in sorted(directory.iterdir()):
        if may_be_dicom(path.name) and path.is_file() and (uid := read_series_uid(path)) is not None:
            series[uid].append(path)
    return series


def may_be_dicom(name: str) -> bool:
    """Return whether `name` could be a DICOM file name. Archives also use a bare number or a UID."""
    suffix = Path(name).suffix.lower()
    return not name.startswith(".") and (suffix in (".dcm", ".dicom", "") or suffix[1:].isdigit())


def read_series_uid(path: Path) -> str | None:
    """Return the series UID of `path`, `DAMAGED_SERIES` if it is unreadable, or None if it is not a slide file."""
    stat = path.stat()
    return _read_series_uid_cached(path, stat.st_mtime_ns, stat.st_size)


# Opening a slide scans its directory, which may hold a whole cohort. `cache_key` invalidates a modified file.
@lru_cache(maxsize=100_000)
def _read_series_uid_cached(path: Path, *cache_key: int) -> str | None:
    if not is_dicom(path):
        return DAMAGED_SERIES if path.suffix.lower() == ".dcm" else None
    try:
        header = read_header(path)
        is_slide = header.file_meta.MediaStorageSOPClassUID == VLWholeSlideMicroscopyImageStorage
        return str(header.SeriesInstanceUID) if is_slide else None
    except Exception:
        return DAMAGED_SERIES
