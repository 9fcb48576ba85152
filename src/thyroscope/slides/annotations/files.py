"""Loading annotations from any supported format, and saving them as GeoJSON."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import ParseError

import shapely
from shapely.errors import ShapelyError

from thyroscope.errors import FileError
from thyroscope.progress import LogMessage, log_messages
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.annotations.containers import GEOJSON_SUFFIXES, XML_SUFFIXES, read_documents, split_suffix
from thyroscope.slides.annotations.geojson import format_geojson, parse_geojson
from thyroscope.slides.annotations.predictions import exclude_predictions
from thyroscope.slides.annotations.xml_formats import parse_xml
from thyroscope.slides.limits import MAX_ANNOTATIONS, check_limit
from thyroscope.storage import PathLike, check_replaceable, write_file

ANNOTATION_SUFFIXES = (*GEOJSON_SUFFIXES, *XML_SUFFIXES)
REGION_SUFFIX_PATTERN = re.compile(r"\.region-(\d+)$", re.IGNORECASE)
_MAX_COORDINATE = 10**9
_PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    ParseError,
    ShapelyError,
)


def load_annotations(path: PathLike, *, include_predictions: bool = False) -> list[Annotation]:
    """Load the annotations in a file.

    Args:
        path: QuPath GeoJSON, optionally in a gzip or ZIP archive, or the XML of ImageScope, HALO or ASAP.
        include_predictions: Whether to keep model predictions that no person has accepted. By default they are
            excluded, with a logged warning.

    Returns:
        The annotations in file order, in (x, y) level-0 pixels.

    Raises:
        ThyroscopeError: If the file is missing, malformed or exceeds a size limit.
    """
    path = Path(path)
    documents = read_documents(path)
    # Count tokens first, because parsing a file over the limit would take minutes and gigabytes.
    texts = (content.replace(b"\0", b"") for _, content in documents)
    annotation_count = sum(
        text.count(token) for text in texts for token in (b'"coordinates"', b"<Region ", b"<Annotation ")
    )
    check_limit(path, annotation_count, "annotations", MAX_ANNOTATIONS)
    annotations = [annotation for name, content in documents for annotation in _parse_document(path, name, content)]
    if include_predictions:
        return annotations
    annotations, warnings = exclude_predictions(annotations, path)
    for warning in warnings:
        log_messages(LogMessage(warning, warning=True))
    return annotations


def _parse_document(path: Path, name: str, content: bytes) -> list[Annotation]:
    """Parse `content`, which is the file `path` or its archive member `name`."""
    is_xml = split_suffix(name)[1] in XML_SUFFIXES
    try:
        annotations = parse_xml(content) if is_xml else parse_geojson(content)
        if not (
            abs(shapely.get_coordinates([annotation.geometry for annotation in annotations])) < _MAX_COORDINATE
        ).all():
            raise ValueError(f"some coordinates are not finite or exceed {_MAX_COORDINATE:,}")
    except _PARSE_ERRORS as error:
        if is_xml:
            raise FileError(
                f"{path} is not ImageScope, HALO or ASAP annotations ({error}). Save them again."
            ) from error
        raise FileError(
            f"{path} is not GeoJSON annotations ({error}). In QuPath, use File > Export objects as GeoJSON."
        ) from error
    if match := REGION_SUFFIX_PATTERN.search(split_suffix(path.name)[0]) or REGION_SUFFIX_PATTERN.search(
        split_suffix(name)[0]
    ):
        return [replace(annotation, region=int(match[1])) for annotation in annotations]
    return annotations


def save_annotations(annotations: Sequence[Annotation], path: PathLike, *, overwrite: bool = False) -> list[Path]:
    """Save annotations as GeoJSON for QuPath.

    QuPath treats each scan region as an image, so annotations with a `region` go to `<stem>.region-<n>.geojson`.

    Args:
        annotations: The annotations to save.
        path: The output file for annotations whose `region` is None, and the base name for the others.
        overwrite: Whether to replace existing files that have different content.

    Returns:
        The paths of the files written.

    Raises:
        ThyroscopeError: If a file cannot be written, or would be replaced without `overwrite`.
    """
    path = Path(path)
    stem = REGION_SUFFIX_PATTERN.sub("", path.stem)
    annotations_by_file: dict[Path, list[Annotation]] = {}
    for annotation in annotations:
        file = path if annotation.region is None else path.with_stem(f"{stem}.region-{annotation.region}")
        annotations_by_file.setdefault(file, []).append(annotation)
    if path not in annotations_by_file and stem == path.stem:
        # Empty the file of any region whose annotations have all been deleted.
        for file in path.parent.glob(f"{glob.escape(stem)}.region-*{path.suffix}"):
            annotations_by_file.setdefault(file, [])
    contents = {file: format_geojson(group) for file, group in (annotations_by_file or {path: []}).items()}
    for file, content in contents.items():
        check_replaceable(file, content, overwrite)
    for file, content in contents.items():
        write_file(file, content)
    return list(contents)
