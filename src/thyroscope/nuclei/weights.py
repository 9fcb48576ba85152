"""A detector's weights as bytes, which datasets and models store and pass on without importing torch."""

import hashlib
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

from thyroscope.errors import FileError
from thyroscope.storage import Manifest, PathLike, wrap_load_errors

DETECTOR_FILE = "detector.safetensors"


@dataclass(frozen=True)
class DetectorWeights:
    content: bytes = field(repr=False)
    """In safetensors format."""
    path: Path = field(compare=False)
    """The file that the weights were read from or written to."""

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:16]

    def save(self, directory: Path) -> None:
        """Write the weights into the staging `directory` of a dataset, model or detector."""
        (directory / DETECTOR_FILE).write_bytes(self.content)


class DetectorManifest(Manifest):
    """The contents of `detector.json`, which describes a fine-tuned detector."""

    kind: ClassVar[str] = "detector"

    fingerprint: str
    parent_fingerprint: str
    """The detector that was fine-tuned."""
    field_count: int
    nucleus_count: int


@cache
def load_shipped_weights() -> DetectorWeights:
    return load_stored_weights(Path(__file__).parent)


def load_stored_weights(directory: Path, expected_fingerprint: str | None = None) -> DetectorWeights:
    """Return the weights in `directory`. Raise `FileError` if they lack `expected_fingerprint`."""
    path = directory / DETECTOR_FILE
    with wrap_load_errors(path):
        weights = DetectorWeights(path.read_bytes(), path)
        if expected_fingerprint not in (None, weights.fingerprint):
            raise ValueError(f"its fingerprint is {weights.fingerprint}, not {expected_fingerprint}")
    return weights


def load_detector_weights(path: PathLike | None) -> DetectorWeights:
    """Return the weights in the detector, model or dataset directory `path`, or the shipped ones if it is None."""
    if path is None:
        return load_shipped_weights()
    directory = Path(path).parent if Path(path).name == DETECTOR_FILE else Path(path)
    if DetectorManifest.get_path(directory).exists() or DetectorManifest.get_unfinished_marker(directory).exists():
        return load_stored_weights(directory, DetectorManifest.read(directory).fingerprint)
    if not (directory / DETECTOR_FILE).is_file():
        raise FileError(f"{path} is not a detector. Give the directory that contains {DETECTOR_FILE}.")
    return load_stored_weights(directory)
