"""Opens the project of a slide directory or a cohort table, and creates it on first use."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from platformdirs import user_documents_path

from thyroscope.classes import DEFAULT_CLASSES, get_canonical_category, parse_classes
from thyroscope.cohorts.aliases import Aliases, get_aliases_path, load_aliases
from thyroscope.cohorts.parser import Row, normalize_path_cell, parse_cohort_table, parse_row, read_raw_rows
from thyroscope.cohorts.paths import PathResolver
from thyroscope.datasets.label_overrides import get_overrides_path, load_overrides
from thyroscope.errors import raise_problems
from thyroscope.progress import CommandMessage, Job, LogMessage, Progress
from thyroscope.slides.formats.registry import describe_skipped_files, find_slides
from thyroscope.storage import compute_digest, wrap_os_errors
from thyroscope.workflows.project.project import TABLE_FILE, Project, ProjectManifest

_DEFAULT_TABLE_NAMES = (TABLE_FILE, "cohort.xlsx")


def open_project_job(
    source: Path, classes: str | Sequence[str] = DEFAULT_CLASSES, new_aliases: Mapping[str, str] | None = None
) -> Job[Project]:
    """Open the project of `source` and add any new slides to it, or create it. The source files are not modified.

    Args:
        source: A project directory, a directory of slides or a cohort table.
        classes: The classes of a new project.
        new_aliases: Additional aliases for a new project.
    """
    yield Progress("Opening the project", 0, 1)
    source = source.resolve()
    directory = _select_project_directory(source)
    if ProjectManifest.get_path(directory).exists() and (directory / TABLE_FILE).exists():
        project = Project(directory)
        if new_rows := _find_new_rows(project):
            project.edit_rows(new_rows)
            yield LogMessage(f"New slides: {len(new_rows)}.")
    else:
        project = _create_project(directory, source, parse_classes(classes), new_aliases or {})
        yield LogMessage(f"Project created in {directory}.")
    if slide_directory := project.settings.slides_folder:
        for warning in describe_skipped_files(project.resolve_path(slide_directory)):
            yield LogMessage(warning, warning=True)
    yield CommandMessage.from_arguments("view", project=directory)
    return project


def _select_project_directory(source: Path) -> Path:
    """Return the project directory of `source`: next to the slides or, if read-only, in the user's documents."""
    parent = source if source.is_dir() else source.parent
    if source in (parent, parent / TABLE_FILE) and ProjectManifest.get_path(parent).exists():
        return parent
    has_default_name = source.is_dir() or source.name in _DEFAULT_TABLE_NAMES
    preferred = parent / ("thyroscope-project" if has_default_name else f"thyroscope-project-{source.stem}")
    fallback = user_documents_path() / "Thyroscope" / f"{parent.name}-{compute_digest(preferred)[:6]}"
    for directory in (preferred, fallback):
        if ProjectManifest.get_path(directory).exists():
            return directory
    # On Windows, os.access reports every directory as writable, so test by creating one.
    try:
        if not preferred.exists():
            preferred.mkdir()
            preferred.rmdir()
    except OSError:
        return fallback
    return preferred


def _find_table(source: Path) -> Path | None:
    """Return `source` if it is a file, and otherwise the cohort table in it, if any."""
    if not source.is_dir():
        return source
    return next((source / name for name in _DEFAULT_TABLE_NAMES if (source / name).exists()), None)


def _create_project(directory: Path, source: Path, classes: tuple[str, ...], new_aliases: Mapping[str, str]) -> Project:
    table_path = _find_table(source)
    aliases = load_aliases(get_aliases_path(source)).apply_changes(new_aliases, classes)
    records = parse_cohort_table(table_path, aliases, PathResolver(), classes=None) if table_path else []
    slide_paths = [] if table_path else find_slides(source)
    if not records and not slide_paths:
        problem = f"No slides found in {source}. Choose the directory that contains them."
        raise_problems([problem, *describe_skipped_files(source)])
    with wrap_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    ProjectManifest(classes=classes).write(directory)
    project = Project(directory)
    if aliases.targets:
        aliases.save(get_aliases_path(project.table_path))
    if table_path:
        _import_table(project, table_path, aliases)
    else:
        project.update_settings(slides_folder=project.format_path(source))
        project.edit_rows(_build_rows(project, slide_paths))
    return project


def _import_table(project: Project, table_path: Path, aliases: Aliases) -> None:
    """Copy the rows and label overrides of the table at `table_path` into `project`, with rebased paths."""
    resolver = PathResolver()
    rows = {}
    for row in read_raw_rows(table_path, aliases).values():
        record = parse_row(table_path, row, resolver)
        slide = project.format_path(record.path)
        annotations = {"annotations": project.format_path(record.annotations[0])} if row.get("annotations") else {}
        rows[slide] = row | {"slide": slide} | annotations
    overrides = load_overrides(get_overrides_path(table_path))
    if len(overrides):
        # Overrides for slides outside the table are imported too. Tiling matches them by content, or reports them.
        new_names = {}
        for name in overrides["slide"].unique():
            path = resolver.find(table_path.parent, normalize_path_cell(name))
            new_names[name] = project.format_path(path) if path.is_absolute() else name
        project.record_overrides(overrides.assign(slide=overrides["slide"].map(new_names)))
    project.edit_rows(rows)


def _find_new_rows(project: Project) -> dict[str, Row]:
    """Return a row for each slide in the project's slide directory that was never in the table."""
    slide_directory = project.settings.slides_folder
    rows = _build_rows(project, find_slides(project.resolve_path(slide_directory))) if slide_directory else {}
    known_slides = {*project.rows, *project.settings.removed}
    return {slide: row for slide, row in rows.items() if slide not in known_slides}


def _build_rows(project: Project, slide_paths: Sequence[Path]) -> dict[str, Row]:
    """Return a table row by slide name. A slide in a subdirectory that is named after a class gets that label."""
    root = project.resolve_path(project.settings.slides_folder or "")
    aliases = project.load_aliases()
    rows = {}
    for path in slide_paths:
        subdirectories = path.relative_to(root).parts[:-1]
        name = subdirectories[0] if subdirectories else ""
        # A directory named "2" or "2 - Kim" is more likely a case than category II.
        may_be_class = name and not name.isdigit() and (not name[0].isdigit() or get_canonical_category(name))
        is_class = may_be_class and aliases.match_class(name, project.settings.classes)
        rows[project.format_path(path)] = {"label": name if is_class else ""}
    return rows
