"""Hamamatsu VMS and VMU: an INI file that names the image files beside it. OpenSlide reads the pixels."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from thyroscope.errors import FileError
from thyroscope.slides.formats.openslide import read_with_openslide
from thyroscope.slides.protocol import Contents

HAMAMATSU_SUFFIXES = (".vms", ".vmu")
_REQUIRED_KEYS = ("ImageFile", "MapFile")
_OPTIONAL_KEYS = ("OptimisationFile", "MacroImage")


def read_hamamatsu(path: Path, resources: ExitStack) -> Contents:
    files = list_image_files(path, _REQUIRED_KEYS)
    if missing := [file.name for file in files if not file.is_file()]:
        raise FileError(f"{path} needs {', '.join(missing)} beside it. Copy every file of the slide from its source.")
    contents = read_with_openslide(path, resources, [path, *files])
    return replace(contents, format=f"Hamamatsu {path.suffix[1:].upper()}")


def list_image_files(path: Path, keys: tuple[str, ...] = _REQUIRED_KEYS + _OPTIONAL_KEYS) -> list[Path]:
    """Return the files that the INI file `path` names in the entries that start with any of `keys`."""
    entries = (line.partition("=") for line in path.read_text("utf-8", "replace").splitlines())
    return [path.parent / name.strip() for key, _, name in entries if key.strip().startswith(keys)]
