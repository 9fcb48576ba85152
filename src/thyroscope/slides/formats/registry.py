"""Selecting the reader for a path, and finding the slides in a directory.

To add a slide format:

1. Write `read_<format>(path, resources) -> Contents` in a new module of this package. `thyroscope.slides.protocol`
   has an example. `shared_file`, `compression`, `channels`, `metadata` and `variants` have helpers.
2. Return it from `_select_file_reader`, by signature or suffix, or from `_select_directory_reader`. A format that
   is a directory also needs a case in `is_slide_directory` and `find_slides`. A TIFF variant is dispatched in
   `tiff.reader.read_tiff` instead.
3. Add its suffix to `SLIDE_SUFFIXES` and to the reader's `filename_patterns` in both copies of `napari.yaml`, remove it
   from `_UNSUPPORTED_SUFFIXES`, and add its name to `_FORMAT_NAMES` and `docs/formats.md`.
4. Add a writer of small files to `tests/scanners`, and list it in `WRITERS` in `tests/scanners/catalog.py`. The
   tests that all formats share then check its pixels and its handling of damaged files.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from thyroscope.errors import FileError, ThyroscopeError, format_name_list
from thyroscope.slides.formats.hamamatsu import HAMAMATSU_SUFFIXES, list_image_files, read_hamamatsu
from thyroscope.slides.formats.image import read_jpeg_2000, read_jpeg_or_png
from thyroscope.slides.formats.isyntax import read_isyntax
from thyroscope.slides.formats.openslide import read_mrxs
from thyroscope.slides.formats.tiff.reader import read_tiff
from thyroscope.slides.formats.variants import create_unsupported_error, is_unsupported_error
from thyroscope.slides.formats.vsi.reader import read_vsi
from thyroscope.slides.formats.vsi.records import ROOT_OFFSET, SET_MAGIC
from thyroscope.slides.limits import check_regions
from thyroscope.slides.protocol import Contents, Reader
from thyroscope.storage import wrap_os_errors

_TIFF_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".avs")
SLIDE_SUFFIXES = (
    *(".vsi", ".mrxs", ".czi", ".isyntax", ".kfb", *HAMAMATSU_SUFFIXES, ".dcm", ".zarr", *_TIFF_SUFFIXES),
    *(".jpg", ".jpeg", ".png", ".jp2", ".j2k"),
)
# Slide formats that have no reader. `find_slides` lists them, so that they cause an error instead of being skipped.
_UNSUPPORTED_SUFFIXES = (".sdpc", ".svslide", ".bmp", ".heic")
# Annotations, tables, documents, scripts, viewers' sidecar files and Thyroscope's outputs.
_NON_SLIDE_SUFFIXES = (
    *(".geojson", ".json", ".xml", ".annotations", ".ndpa", ".qpdata", ".qpproj", ".geojson.gz", ".json.gz", ".xml.gz"),
    *(".geojson.zip", ".json.zip", ".csv", ".tsv", ".txt", ".xls", ".xlsx", ".ods", ".parquet"),
    *(".md", ".pdf", ".doc", ".docx", ".pptx", ".html", ".svg", ".py", ".ipynb", ".groovy", ".sh", ".yaml", ".yml"),
    *(".toml", ".ini", ".db", ".opt", ".log", ".md5", ".sha256", ".bfmemo", ".lnk", ".lock", ".unfinished"),
    *(".h5", ".h5ad", ".npy", ".npz", ".pt", ".onnx", ".safetensors"),
)
_JPEG_2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_IMAGE_SIGNATURES = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+", b"\xff\xd8\xff", b"\x89PNG", *_JPEG_2000_SIGNATURES)
_OUTPUT_MANIFESTS = {"model.json", "result.json"}
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zattrs")
_PROJECT_AND_DATASET_MARKERS = {"project.json", "dataset.json", "dataset.unfinished"}
_FORMAT_NAMES = (
    "VSI, SVS, NDPI, VMS, VMU, SCN, MRXS, BIF, CZI, iSyntax, KFB, DICOM, OME-Zarr, QPTIFF, TIFF, JPEG, JPEG 2000 or PNG"
)


def read_contents(path: Path, resources: ExitStack) -> Contents:
    """Read the slide at `path` with the matching reader, and check its size limits.

    Open files are registered in `resources`. Parser exceptions are raised as `FileError`.
    """
    with wrap_os_errors(path):
        reader = _select_directory_reader(path) if path.is_dir() else _select_file_reader(path)
    try:
        contents = reader(path, resources)
        check_regions(path, contents.regions)
    except ThyroscopeError:
        raise
    except Exception as error:
        # The parsers raise many exception types on damaged files.
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:200]
        if is_unsupported_error(error):
            raise create_unsupported_error(path, cause.partition(". ")[0]) from error
        raise FileError(f"{path} is truncated or damaged ({cause}). Copy it again from its source.") from error
    if not contents.regions:
        raise FileError(f"{path} holds only a label or an overview, and no scan of the specimen. Scan it again.")
    return contents


def _select_file_reader(path: Path) -> Reader:
    """Return the reader for the file `path`, by its signature and suffix."""
    with path.open("rb") as file:
        header = file.read(132)
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        return read_mrxs
    if not header:
        raise FileError(f"{path} is empty. Copy it again from its source.")
    if suffix == ".vsi" or header.startswith(SET_MAGIC, ROOT_OFFSET):
        return read_vsi
    if suffix in HAMAMATSU_SUFFIXES:
        return read_hamamatsu
    if suffix == ".isyntax":
        return read_isyntax
    if suffix == ".czi" or header.startswith(b"ZISRAWFILE"):
        from thyroscope.slides.formats.czi import read_czi  # czifile is slow to import

        return read_czi
    if suffix == ".kfb":
        from thyroscope.slides.formats.kfb import read_kfb  # kfbslide is slow to import

        return read_kfb
    if suffix == ".dcm" or (header.endswith(b"DICM") and suffix not in _TIFF_SUFFIXES):
        return _import_dicom_reader()
    if header.startswith((b"II", b"MM")):
        return read_tiff
    if header.startswith((b"\xff\xd8", b"\x89PNG")):
        return read_jpeg_or_png
    if header.startswith(_JPEG_2000_SIGNATURES):
        return read_jpeg_2000
    if suffix == ".ndpis":
        raise create_unsupported_error(path, "an NDPIS set of fluorescence channels", "Open one of its .ndpi files.")
    if suffix == ".ets":
        raise FileError(f"{path} is one part of an Olympus slide. Open its .vsi file.")
    raise FileError(f"{path} is not an image in a supported format. Export it as {_FORMAT_NAMES}.")


def _select_directory_reader(path: Path) -> Reader:
    if _is_zarr(path):
        from thyroscope.slides.formats.ome_zarr import read_ome_zarr  # zarr is slow to import

        return read_ome_zarr
    if _find_dicom_slides(path):
        return _import_dicom_reader()
    raise FileError(f"{path} is a directory, but neither DICOM nor OME-Zarr. Supported formats: {_FORMAT_NAMES}.")


def _import_dicom_reader() -> Reader:
    from thyroscope.slides.formats.dicom.reader import read_dicom  # pydicom is slow to import

    return read_dicom


def is_slide_directory(directory: Path) -> bool:
    """Return whether `directory` is itself one slide: an OME-Zarr image or a single DICOM series."""
    return _is_zarr(directory) or _find_dicom_slides(directory) == [directory]


def _is_zarr(directory: Path) -> bool:
    return any((directory / name).is_file() for name in _ZARR_METADATA_FILES)


def find_slides(root: Path) -> list[Path]:
    """Return the sorted slides under `root`, with one path for each multi-file slide.

    Hidden files, projects and datasets are skipped.
    """
    slides = []
    for directory, _, names in _walk_directories(root):
        if _is_zarr(directory):
            slides.append(directory)
            continue
        with wrap_os_errors(directory):
            slides += _find_dicom_slides(directory)
        slides += [directory / name for name in names if _has_slide_suffix(name)]
    return sorted(slides)


def find_skipped_files(directory: Path) -> list[Path]:
    """Return the files under `directory` that `find_slides` omits, and that a user could have meant as slides.

    Annotations, tables, documents, hidden files, the files of a listed slide and Thyroscope's outputs are excluded.
    """
    from thyroscope.slides.formats.dicom.series import find_series  # pydicom is slow to import

    skipped = []
    for parent, subdirectories, names in _walk_directories(directory):
        if _is_zarr(parent) or not _OUTPUT_MANIFESTS.isdisjoint(names):
            subdirectories.clear()
            continue
        paths = [parent / name for name in names]
        sidecars = {path.stem for path in paths if path.suffix.lower() == ".mrxs"}
        sidecars |= {f"_{path.stem}_" for path in paths if path.suffix.lower() == ".vsi"}
        subdirectories[:] = [name for name in subdirectories if name not in sidecars]
        with wrap_os_errors(parent):
            dicom_files = {file for files in find_series(parent).values() for file in files}
            skipped += [path for path in paths if path not in dicom_files and _is_skipped_image(path)]
    return sorted(skipped)


def describe_skipped_files(path: Path) -> list[str]:
    """Return a warning if `path` is a directory in which `find_skipped_files` finds any files."""
    names = [file.relative_to(path).as_posix() for file in find_skipped_files(path)] if path.is_dir() else []
    return [
        f"Files in {path} that are not in a supported slide format ({len(names)}): {format_name_list(names)}."
    ] * bool(names)


def _walk_directories(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield as `os.walk` does, without hidden names, projects, datasets, or the parts of a zarr, VMS or VMU."""
    for parent, subdirectories, names in os.walk(root):
        directory = Path(parent)
        is_output = directory != root and not _PROJECT_AND_DATASET_MARKERS.isdisjoint(names)
        is_leaf = is_output or _is_zarr(directory)
        subdirectories[:] = [] if is_leaf else [name for name in subdirectories if not name.startswith(".")]
        if not is_output:
            paths = [directory / name for name in names if not name.startswith(".")]
            parts: set[Path] = set()
            for path in (path for path in paths if path.suffix.lower() in HAMAMATSU_SUFFIXES):
                with suppress(OSError):  # Opening that slide reports the error.
                    parts |= set(list_image_files(path)) - {path}
            yield directory, subdirectories, [path.name for path in paths if path not in parts]


def _has_slide_suffix(name: str) -> bool:
    """Return whether the file `name` has a slide suffix other than .dcm. DICOM files are listed by series."""
    return name.lower().endswith(SLIDE_SUFFIXES + _UNSUPPORTED_SUFFIXES) and not name.lower().endswith(".dcm")


def _is_skipped_image(path: Path) -> bool:
    """Return whether `path` has an unknown suffix, or no suffix and an image signature."""
    if _has_slide_suffix(path.name) or path.name.lower().endswith(_NON_SLIDE_SUFFIXES):
        return False
    if path.suffix or not path.is_file():
        return bool(path.suffix)
    with path.open("rb") as file:
        return file.read(8).startswith(_IMAGE_SIGNATURES)


def _find_dicom_slides(directory: Path) -> list[Path]:
    """Return `[directory]` if it holds one DICOM series, and otherwise one file per series and each damaged file."""
    from thyroscope.slides.formats.dicom.series import DAMAGED_SERIES, find_series  # pydicom is slow to import

    series = find_series(directory)
    damaged = series.pop(DAMAGED_SERIES, [])
    return [directory] if len(series) == 1 else [files[0] for files in series.values()] + damaged
