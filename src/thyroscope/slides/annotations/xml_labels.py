"""Finding the class of a region in an ImageScope or HALO layer."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from thyroscope.classes import parse_bethesda_category

_DEFAULT_LAYER_NAME = re.compile(r"(Layer \d+)?")
_CLASS_FIELD = re.compile(
    r"description|text|name|label|class(ification)?|diagnosis|bethesda|(bethesda )?category", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


class LayerLabels:
    """The class is the layer's name. In an unnamed layer it is the region's text, or an attribute of either."""

    def __init__(self, layer: Element) -> None:
        name = layer.get("Name", "").strip()
        self._layer_name = None if _DEFAULT_LAYER_NAME.fullmatch(name) else name
        self._layer_candidates = list(_read_candidates(layer, {}))
        headers = layer.iterfind("Regions/RegionAttributeHeaders/AttributeHeader")
        self._field_by_id = {header.get("Id", ""): header.get("Name", "") for header in headers}

    def get_label_and_name(self, region: Element) -> tuple[str | None, str | None]:
        """Return the class of `region`, and its text or HALO comments if those are not the class."""
        text = region.get("Text", "").strip()
        candidates = [text, *_read_candidates(region, self._field_by_id), *self._layer_candidates]
        label = self._layer_name or min(filter(None, candidates), key=_rank_candidate, default=None)
        comments = "; ".join(comment.get("Body", "") for comment in region.iterfind("Comments/Comment"))
        return label, (text if self._layer_name or text != label else "") or comments or None


def _read_candidates(element: Element, field_by_id: dict[str, str]) -> Iterator[str]:
    """Yield the attribute names and values of `element` that can be a class.

    The `Name` of a region's attribute is the `Id` of a column header, which `field_by_id` resolves.
    """
    for attribute in element.iterfind("Attributes/Attribute"):
        name = attribute.get("Name", "").strip()
        value = attribute.get("Value", "").strip()
        is_class_field = _CLASS_FIELD.fullmatch(field_by_id.get(name, name))
        # A number in any other field is a measurement.
        if is_class_field or not _NUMBER.fullmatch(value):
            yield value
        if not is_class_field and not _NUMBER.fullmatch(name) and (not value or parse_bethesda_category(name)):
            yield name


def _rank_candidate(candidate: str) -> int:
    """Prefer a Bethesda category to other text, and text to a number, which is usually a serial number."""
    if _NUMBER.fullmatch(candidate):
        return 2
    return 0 if parse_bethesda_category(candidate) else 1
