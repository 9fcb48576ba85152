"""The record of one slide in a cohort."""

from dataclasses import dataclass, field
from pathlib import Path

TEST_FOLD = "test"


@dataclass(frozen=True)
class SlideRecord:
    name: str
    """The slide's path relative to the cohort table or directory."""
    path: Path
    patient: str
    label: str | None = None
    mpp: float | None = None
    annotations: tuple[Path, ...] = ()
    fold: str | None = None
    extras: dict[str, str] = field(default_factory=dict)
    """The table's other columns, including `specimen`."""
