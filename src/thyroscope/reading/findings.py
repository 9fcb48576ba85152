"""The findings that a reader steps through: a slide's cell groups, and the areas that no group represents."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd
import shapely

from thyroscope.arrays import Indices, Mask
from thyroscope.classes import NONDIAGNOSTIC, get_benign_index
from thyroscope.nuclei.cells import Cells, locate_in_patches
from thyroscope.nuclei.groups import NO_GROUP
from thyroscope.qc.reliability import NOVELTY_THRESHOLD, flag_reliable
from thyroscope.reading.frames import Frame
from thyroscope.results.cell_result import CellResult
from thyroscope.results.result import Result

MAX_AREAS_PER_CLASS = 500
"""The limit also applies to the unreliable areas, and to the unreadable ones."""


class FindingKind(StrEnum):
    GROUP = "group"
    AREA = "area"
    """A patch."""
    UNREADABLE = "unreadable"


_DEFAULTS = {
    "group": NO_GROUP,
    "label": None,
    "focus": "",
    "tag": "",
    "confidence": np.nan,
    "is_reliable": True,
    "has_unreliable_patch": False,
    "is_novel": False,
    "nucleus_count": 0,
    "well_seen_count": 0,
}
_COLUMNS = ["kind", "region", "plane", "geometry", *_DEFAULTS]


def build_findings(result: Result | None, cells: Cells | None) -> pd.DataFrame:
    """Return a row for each cell group, in the order of `cells.groups`, followed by the areas.

    An area is an unreadable patch, or a positive or unreliable patch outside every group, so that a detector miss
    hides no evidence. Nor does a group's average: its `focus` is the most severe class of a reliable patch with its
    nuclei, if that is positive and not already the group's reliable class.

    Returns:
        The fields of `Frame`, with `kind`, `geometry` (x, y), `group`, `label`, `focus`, `tag`, `confidence`,
        `is_reliable`, `has_unreliable_patch`, `is_novel`, `nucleus_count` and `well_seen_count`.
    """
    tables = [_tabulate_groups(cells)] if cells else []
    if result:
        patches, classes = result.get_patch_predictions(), result.manifest.layout.classes
        if cells and cells is result.cells:
            patch_rows, group_rows = _match_patches_to_groups(patches, cells)
            tables[0] = _summarize_patches(tables[0], patches.iloc[patch_rows], group_rows, classes)
            patches = patches[~np.isin(np.arange(len(patches)), patch_rows)]
        tables.append(_tabulate_areas(patches, classes[get_benign_index(classes) + 1 :] if cells else classes))
    if source := result or (cells if isinstance(cells, CellResult) else None):
        unreadable = _tabulate_patches(source.unread[:MAX_AREAS_PER_CLASS], FindingKind.UNREADABLE)
        tables.append(unreadable.assign(is_reliable=False))
    return concatenate_findings(tables)


def concatenate_findings(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join `tables`, fill in their missing columns, and compute each row's bounds from its `geometry`."""
    completed = [table.assign(**{name: _DEFAULTS[name] for name in _DEFAULTS if name not in table}) for table in tables]
    nonempty = [table[_COLUMNS] for table in completed if len(table)]
    findings = pd.concat(nonempty, ignore_index=True) if nonempty else pd.DataFrame(columns=_COLUMNS)
    dtypes: dict[str, Any] = {name: type(default) for name, default in _DEFAULTS.items()}
    dtypes |= {
        "label": "str",
        "region": int,
        "plane": int,
    }
    left, top, right, bottom = shapely.bounds(findings["geometry"].to_numpy(object)).reshape(-1, 4).T
    return findings.astype(dtypes).assign(top=top, left=left, bottom=bottom, right=right)


def get_frame(finding: Mapping[str, Any]) -> Frame:
    region, plane, *bounds = (finding[name] for name in Frame._fields)
    return Frame(int(region), int(plane), *map(float, bounds))


def _tabulate_groups(cells: Cells) -> pd.DataFrame:
    groups = cells.groups
    table = groups.filter(_COLUMNS).assign(kind=FindingKind.GROUP)
    if "label" not in groups:
        return table
    return table.assign(confidence=1 - groups["uncertainty"], is_reliable=groups["reliable"] | groups["label"].isna())


def _tabulate_patches(patches: pd.DataFrame, kind: FindingKind) -> pd.DataFrame:
    y, x, size = (patches[name].to_numpy(float) for name in ("y", "x", "size"))
    return patches.filter(_COLUMNS).assign(kind=kind, geometry=shapely.box(x, y, x + size, y + size))


def _tabulate_areas(patches: pd.DataFrame, listed_classes: Sequence[str]) -> pd.DataFrame:
    """Return the most confident reliable `patches` of `listed_classes`, and the most stained unreliable ones."""
    patches = patches.assign(
        confidence=1 - patches["uncertainty"],
        is_reliable=flag_reliable(patches),
        is_novel=patches["novelty"] > NOVELTY_THRESHOLD,
    )
    is_listed = patches["is_reliable"] & patches["label"].isin(listed_classes) & (patches["label"] != NONDIAGNOSTIC)
    selected = [
        patches[is_listed].sort_values("confidence", ascending=False).groupby("label").head(MAX_AREAS_PER_CLASS),
        patches[~patches["is_reliable"]].sort_values("stained", ascending=False)[:MAX_AREAS_PER_CLASS],
    ]
    return _tabulate_patches(pd.concat(selected), FindingKind.AREA)


def _match_patches_to_groups(patches: pd.DataFrame, cells: Cells) -> tuple[Indices, Indices]:
    """Return the positions of each pair of a patch and a group that has a nucleus in it."""
    members = cells.nuclei.loc[cells.nuclei["group"] != NO_GROUP, ["region", "y", "x", "group"]]
    positions = locate_in_patches(members, patches)
    keys = pd.unique((positions * len(cells.groups) + members["group"].to_numpy())[positions >= 0])
    return np.divmod(keys, max(1, len(cells.groups)))


def _summarize_patches(
    groups: pd.DataFrame, patches: pd.DataFrame, group_rows: Indices, classes: Sequence[str]
) -> pd.DataFrame:
    """Return `groups` with the columns that depend on `patches`, each of which belongs to one of `group_rows`."""

    def get_maxima(values: Indices | Mask) -> Indices:
        maxima = np.zeros(len(groups), int)
        np.maximum.at(maxima, group_rows, values.astype(int))
        return maxima

    def get_severities(labels: pd.Series, is_reliable: pd.Series) -> Indices:
        return np.where(is_reliable, pd.Index(classes).get_indexer(pd.Index(labels)), 0)

    is_reliable = flag_reliable(patches)
    severities = get_maxima(get_severities(patches["label"], is_reliable))
    has_focus = severities > get_severities(groups["label"], groups["is_reliable"]).clip(get_benign_index(classes))
    return groups.assign(
        focus=np.where(has_focus, np.array(classes)[severities], ""),
        has_unreliable_patch=get_maxima(~is_reliable.to_numpy()) > 0,
        is_novel=get_maxima(patches["novelty"].to_numpy() > NOVELTY_THRESHOLD) > 0,
    )
