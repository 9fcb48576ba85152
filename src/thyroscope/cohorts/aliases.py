"""User-defined aliases for class and column names, stored next to the cohort table."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from thyroscope.classes import IGNORE, match_class, normalize_name
from thyroscope.errors import FileError, UsageError
from thyroscope.storage import wrap_os_errors, write_file

COHORT_COLUMNS = ("slide", "patient", "specimen", "label", "mpp", "annotations", "fold")
_FILE_NAME = "thyroscope-names.json"


class Aliases:
    """Maps each alias to a target: a class, Ignore, or one of `COHORT_COLUMNS`. Lookup uses `normalize_name`."""

    def __init__(self, targets: Mapping[str, str]) -> None:
        last_by_key = {normalize_name(name): (name, target) for name, target in targets.items()}
        self.targets = {name: target for name, target in last_by_key.values() if target}
        self._target_by_key = {normalize_name(name): target for name, target in self.targets.items()}

    def resolve_column(self, heading: str) -> str:
        """Return the column that `heading` is an alias of, or otherwise `heading` in lower case."""
        target = self._target_by_key.get(normalize_name(heading), "").lower()
        return target if target in COHORT_COLUMNS else heading.strip().lower()

    def match_class(self, label: str, classes: Sequence[str]) -> str | None:
        """Resolve `label` if it is a class alias, and return `classes.match_class` of the result."""
        target = self._target_by_key.get(normalize_name(label), label)
        return match_class(label if target.lower() in COHORT_COLUMNS else target, classes)

    def apply_changes(self, changes: Mapping[str, str], classes: Sequence[str]) -> "Aliases":
        """Return a copy with `changes` validated against `classes` and applied. A blank target removes an alias."""
        for name, target in changes.items():
            if target and target.lower() not in COHORT_COLUMNS and not match_class(target, classes):
                raise UsageError(
                    f"'{name}' cannot mean '{target}'. Map it to one of the classes {','.join(classes)}, to {IGNORE}, "
                    f"or to a column: {', '.join(COHORT_COLUMNS)}."
                )
        changed_keys = set(map(normalize_name, changes))
        unchanged = {name: target for name, target in self.targets.items() if normalize_name(name) not in changed_keys}
        return Aliases(unchanged | dict(changes))

    def save(self, path: Path) -> None:
        write_file(path, json.dumps(self.targets, indent=1, ensure_ascii=False).encode())


def get_aliases_path(cohort_path: Path) -> Path:
    """Return the path of the aliases file for a cohort table or directory."""
    return (cohort_path if cohort_path.is_dir() else cohort_path.parent) / _FILE_NAME


def load_aliases(path: Path) -> Aliases:
    """Load the aliases in `path`. A missing file is treated as empty."""
    if not path.exists():
        return Aliases({})
    try:
        with wrap_os_errors(path):
            return Aliases({name: target.strip() for name, target in json.loads(path.read_bytes()).items()})
    except (ValueError, AttributeError) as error:
        raise FileError(f'{path} is not a valid aliases file ({error}). Example: {{"PTC": "VI"}}.') from error


def parse_alias_pairs(pairs: Iterable[str]) -> dict[str, str]:
    """Parse strings such as "PTC=VI" into {alias: target}."""
    targets = {}
    for pair in filter(str.strip, pairs):
        name, _, target = pair.rpartition("=")
        if not name.strip():
            raise UsageError(f"'{pair.strip()}' has no alias. Use ALIAS=TARGET, such as PTC=VI.")
        targets[name.strip()] = target.strip()
    return targets


def format_unknown_classes_error(labels: Sequence[str], classes: Sequence[str]) -> str:
    """Return the error message for `labels` that match none of `classes`."""
    return (
        f"{', '.join(map(repr, labels))} {'is' if len(labels) == 1 else 'are'} not among the classes "
        f'{",".join(classes)}. Map to a class or to {IGNORE} (--map "{labels[0]}={classes[-1]}"), or set --classes.'
    )
