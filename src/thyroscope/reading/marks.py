"""What readers have entered on one slide before sign-off: flags, corrections, adequacy overrides and pinned images."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from thyroscope.geometry import Point
from thyroscope.reading.frames import Frame
from thyroscope.settings import Settings
from thyroscope.storage import LOCK_TIMEOUT_SECONDS, Manifest, lock_directory, wrap_os_errors


class Mark(Settings):
    """A reader's entries for one finding. It is matched by location, so it survives a new prediction."""

    frame: Frame
    point: Point
    """A point inside the finding."""
    is_group: bool
    tag: str = ""
    """The tag of a finding that is an annotation."""
    is_flagged: bool = False
    is_pinned: bool = False
    label: str | None = None
    """The class that the reader assigned."""
    is_counted: bool | None = None
    """Whether the group counts toward adequacy, or None to follow the detector."""

    @property
    def is_empty(self) -> bool:
        return not (self.is_flagged or self.is_pinned or self.label) and self.is_counted is None


class SlideMarks(Manifest):
    """The contents of `marks.json`."""

    kind: ClassVar[str] = "marks"

    inputs: str = ""
    marks: Mapping[str, Mark] = {}
    pinned_views: tuple[Frame, ...] = ()
    draft_comment: str = ""
    """The text of a comment that has not been signed yet."""


def get_marks_directory(root: Path, slide_fingerprint: str) -> Path:
    """Return the directory of a slide's marks. It follows the slide's content through a rename, but not a rescan."""
    return root / "reading" / slide_fingerprint


def load_marks(directory: Path) -> SlideMarks:
    return SlideMarks.read(directory) if SlideMarks.get_path(directory).exists() else SlideMarks()


@contextmanager
def lock_new_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary, and lock it for a read-modify-write."""
    with wrap_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory, LOCK_TIMEOUT_SECONDS):
        yield
