"""Resolve the file paths in a cohort table, which may have been written on another operating system."""

import re
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path, PureWindowsPath

from thyroscope.errors import FileError
from thyroscope.slides.annotations.containers import GEOJSON_SUFFIXES, XML_SUFFIXES, is_annotation_file, split_suffix
from thyroscope.slides.annotations.files import REGION_SUFFIX_PATTERN, load_annotations

# QuPath's name for an export from one image of a file, such as "a.vsi - 20x".
_IMAGE_IN_NAME = re.compile(r"(\.\w{3,7}) - .+$")


class PathResolver:
    """Finds slides and annotation files, caching directory listings. `notes` collects warnings for the user."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._list_directory = cache(_list_directory)
        self._annotation_files = cache(self._index_annotations)

    def find(self, directory: Path, path_text: str) -> Path:
        """Resolve `path_text` relative to `directory`. The returned path may not exist.

        Letter case and Unicode normalization are ignored if there is no exact match, as on Windows and macOS.
        """
        path = directory / Path(path_text).expanduser() if path_text.startswith("~/") else directory / path_text
        if path.exists():
            return path
        windows_path = PureWindowsPath(path_text)
        if not windows_path.drive:
            return self._match_parts(directory, Path(path_text).parts) or path
        # The drive or network share is unavailable, but the slides may have been copied with the table.
        for start_index in range(1, len(windows_path.parts)):
            if match := self._match_parts(directory, windows_path.parts[start_index:]):
                self.notes.append(f"There is no {windows_path.drive} here, so its files are taken from {directory}.")
                return match
        return Path(path_text)

    def find_annotations(self, slide: Path) -> tuple[Path, ...]:
        """Return the GeoJSON files named after `slide`, and the XML files if no GeoJSON holds user annotations."""
        index = self._annotation_files(slide.parent)
        candidates = sorted({file for key in _get_slide_keys(slide) for file in index[key]})
        files = [file for file in candidates if is_annotation_file(file)]
        self.notes += [
            f"{file} is not used, as it contains no readable GeoJSON."
            for file in candidates
            if file not in files and split_suffix(file.name)[1] in GEOJSON_SUFFIXES
        ]
        xml_files = tuple(file for file in files if split_suffix(file.name)[1] in XML_SUFFIXES)
        geojson_files = tuple(file for file in files if file not in xml_files)
        if geojson_files and xml_files:
            if all(map(_has_only_predictions, geojson_files)):
                return (*xml_files, *geojson_files)
            self.notes += [f"{file} is not used, as {geojson_files[0].name} takes precedence." for file in xml_files]
        return geojson_files or xml_files

    def _match_parts(self, path: Path, parts: tuple[str, ...]) -> Path | None:
        """Join `parts` to `path` case-insensitively. Return None if a part is missing or ambiguous."""
        for part in parts:
            matches = (
                [path / part] if (path / part).exists() else self._list_directory(path)[_normalize_file_name(part)]
            )
            if len(matches) != 1:
                return None
            path = matches[0]
        return path

    def _index_annotations(self, directory: Path) -> dict[str, list[Path]]:
        """Return the candidate annotation files in `directory`, by slide key."""
        index: dict[str, list[Path]] = defaultdict(list)
        for name, files in self._list_directory(directory).items():
            for key in _get_annotation_keys(name):
                index[key] += files
        return index


def is_annotation_path(path: Path, slide: Path) -> bool:
    """Return whether `PathResolver.find_annotations(slide)` would consider a file at `path`."""
    is_sibling = path.parent.resolve() == slide.parent.resolve()
    return is_sibling and not _get_slide_keys(slide).isdisjoint(_get_annotation_keys(path.name))


def _get_slide_keys(slide: Path) -> set[str]:
    return {
        _normalize_file_name(slide.name),
        _normalize_file_name(slide.stem),
        _normalize_file_name(slide.stem).removesuffix(".ome"),
    }


def _get_annotation_keys(file_name: str) -> set[str]:
    """Return the keys of the slides that a file called `file_name` can annotate."""
    stem, suffix = split_suffix(_normalize_file_name(file_name))
    return {stem, _IMAGE_IN_NAME.sub(r"\1", REGION_SUFFIX_PATTERN.sub("", stem))} if suffix else set()


def _has_only_predictions(file: Path) -> bool:
    try:
        annotations = load_annotations(file, include_predictions=True)
    except FileError:
        return False  # The error is reported when the file is loaded for its labels.
    return bool(annotations) and all(annotation.is_prediction for annotation in annotations)


def _normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _list_directory(directory: Path) -> dict[str, list[Path]]:
    """Return the entries of `directory` by normalized name."""
    listing = defaultdict(list)
    for path in directory.glob("*"):
        listing[_normalize_file_name(path.name)].append(path)
    return listing
