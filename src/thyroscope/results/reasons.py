"""The reasons for a slide's suggested category, and the evidence that each refers to."""

from enum import StrEnum

from thyroscope.settings import Settings


class Evidence(StrEnum):
    """A subset of a slide's findings, or the model. The values are stored."""

    CLASS = "class"
    """The findings of the class `Reason.label`."""
    GROUPS = "groups"
    ADEQUACY = "adequacy"
    UNCERTAIN = "uncertain"
    POORLY_SEEN = "poorly seen"
    NOVEL = "novel"
    UNRELIABLE = "unreliable"
    UNREADABLE = "unreadable"
    MODEL = "model"


class Reason(Settings):
    text: str
    """A clause without an initial capital or a final period."""
    evidence: Evidence | None = None
    label: str | None = None
    requires_review: bool = True
    """False for a supporting finding or a caveat."""
