"""Build a dataset's tables from its complete patch stores, and the warnings about them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from thyroscope.arrays import Mask
from thyroscope.cohorts.duplicates import find_duplicates
from thyroscope.cohorts.linking import link_patients
from thyroscope.datasets.dataset import PARTS_DIRECTORY, Dataset, DatasetManifest
from thyroscope.datasets.extraction import group_into_stores
from thyroscope.datasets.label_overrides import OVERRIDE_KEY, look_up_overrides
from thyroscope.datasets.labels import build_label_columns
from thyroscope.datasets.patch_store import PatchStore
from thyroscope.datasets.sources import SlideSource
from thyroscope.datasets.validation import ValidatedCohort
from thyroscope.errors import format_name_list
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.progress import Job, LogMessage, Progress


def build_linked_slide_table(validated: ValidatedCohort) -> Job[pd.DataFrame]:
    """Return the slide table with a `person` column that links patients, and warn of duplicate images."""
    sources = validated.sources
    # An excluded slide can also link two patients.
    all_sources = sources + validated.excluded_sources
    duplicates = find_duplicates(
        [source.fingerprint.content for source in all_sources], [source.thumbnail_descriptor for source in all_sources]
    )
    persons = link_patients(build_slide_table(all_sources), duplicates)[: len(sources)]
    slides = build_slide_table(sources).assign(person=persons)
    slides["person"] = link_patients(slides)
    slides["thumbnail_hash"] = pd.array([source.thumbnail_hash for source in sources], "str")
    pairs = ((all_sources[first].record, all_sources[second].record) for first, second in duplicates)
    if conflicts := [f"{first.name} and {second.name}" for first, second in pairs if first.patient != second.patient]:
        yield LogMessage(
            "Duplicate images belong to different patients, who are kept together in every split: "
            f"{format_name_list(conflicts)}.",
            warning=True,
        )
    return slides


def assemble_dataset(
    validated: ValidatedCohort, output_directory: Path, inputs_digest: str, slides: pd.DataFrame
) -> Job[Dataset]:
    """Label the patches of the complete stores in `output_directory`, and return the unsaved dataset."""
    extractor = validated.extractor
    overrides_by_slide = dict(iter(validated.overrides.groupby("slide")))
    patch_tables = []
    slide_totals = {}
    cell_summaries = {}
    for group in group_into_stores(validated.sources):
        store_name = extractor.get_store_name(group)
        store = PatchStore(output_directory / PARTS_DIRECTORY / store_name)
        locations = store.read_locations().assign(part=store_name)
        stained_areas = store.get_stained_areas()
        for index, source in enumerate(group):
            slide_name = source.record.name
            rows = locations[locations["source"] == index]
            cells = store.get_cells(index)
            slide_totals[slide_name] = (rows["stored"] == 0).sum(), *stained_areas[index], cells.blood_patch_count
            table = _build_patch_table(
                source,
                rows[rows["stored"] == 1],
                store=store,
                threshold=extractor.tiling.threshold,
                overrides=overrides_by_slide.get(slide_name),
            )
            if cells.summary:
                cell_summaries[slide_name] = cells.summary
            centers = [center or (None, None) for center in cells.group_centers or [None] * len(table)]
            group_y, group_x = np.array(centers, float).reshape(-1, 2).T
            counts = pd.array(cells.nucleus_counts or [None] * len(table), "Int64")
            patch_tables.append(table.assign(nucleus_count=counts, group_y=group_y, group_x=group_x))
            yield Progress("Labeling", len(patch_tables), len(slides))
    patches = pd.concat(patch_tables, ignore_index=True)
    patches["bag"] = patches.groupby(["slide", "bag"], sort=False).ngroup()
    totals = pd.DataFrame(
        slide_totals.values(), list(slide_totals), ["unread_patches", "stain_kept", "stain_dropped", "blood_patches"]
    )
    manifest = DatasetManifest(
        inputs=inputs_digest,
        classes=validated.classes,
        tiling=extractor.tiling,
        knows_patients=validated.cohort.knows_patients,
        max_patches=extractor.max_patches,
        left_out=validated.cohort.left_out,
        from_class_folders=validated.cohort.from_class_directories,
        has_aside=bool(validated.excluded_sources),
        failed=tuple(validated.failures),
        has_icc_profiles=any(source.has_icc_profile for source in (*validated.sources, *validated.excluded_sources)),
        answer_fingerprints=validated.override_fingerprints,
        cells=cell_summaries,
    )
    return Dataset(output_directory, manifest, patches, slides.join(totals, on="slide"))


def build_slide_table(sources: list[SlideSource]) -> pd.DataFrame:
    rows = [
        {"specimen": source.record.name, **source.record.extras}
        | {
            "slide": source.record.name,
            "patient": source.record.patient,
            "label": source.record.label,
            "fold": source.record.fold,
            "mpp": source.mpps[0],
            "fingerprint": source.fingerprint.content,
            "annotations_fingerprint": source.annotations_fingerprint,
        }
        for source in sources
    ]
    table = pd.DataFrame(rows)
    return table.astype(dict.fromkeys(table, "str") | {"mpp": "float64"})


def _build_patch_table(
    source: SlideSource,
    locations: pd.DataFrame,
    *,
    store: PatchStore,
    threshold: Threshold,
    overrides: pd.DataFrame | None,
) -> pd.DataFrame:
    """Return one slide's labeled rows of the patch table. `locations` is indexed by row of `store`."""

    def compute_stain_mask(index: int) -> Mask:
        background_color = locations[["glass_red", "glass_green", "glass_blue"]].iloc[index]
        return threshold.flag_stained_pixels(store.read(locations.index[index]), tuple(background_color))

    record = source.record
    labeler = source.labeler
    annotation_labels = labeler.label_patches(locations, compute_stain_mask) if labeler else [None] * len(locations)
    slide_label = None if labeler and labeler.has_classes else record.label
    override_labels = look_up_overrides(locations, overrides)
    has_ink = locations["ink"].astype(bool).tolist()
    labels = build_label_columns(annotation_labels, slide_label, override_labels, has_ink).set_axis(locations.index)
    table = locations.assign(slide=record.name, patient=record.patient, part_row=locations.index, **labels)
    return table[["slide", "patient", *LOCATION_COLUMNS, "bag", *labels, "stained", "part", "part_row"]]


def report_unused_overrides(dataset: Dataset, validated: ValidatedCohort) -> Iterator[LogMessage]:
    overrides = validated.overrides[validated.overrides["slide"].isin(dataset.slides["slide"])]
    if unused_count := len(overrides) - len(overrides.merge(dataset.patches[OVERRIDE_KEY].drop_duplicates())):
        text = f"Label overrides that match no patch, as the tiling settings or detector have changed: {unused_count}."
        yield LogMessage(text, warning=True)


def list_warnings(dataset: Dataset, sources: list[SlideSource]) -> list[str]:
    """Return warnings about unused annotations, unreadable patches, and slides without patches or labels."""
    warnings = [warning for source in sources if source.labeler for warning in source.labeler.list_warnings()]
    warnings += [
        f"{name}: {count} of its patches could not be read, and are excluded. Copy or scan it again."
        for name, count in dataset.slides[["slide", "unread_patches"]].to_numpy()
        if count
    ]
    slide_names = dataset.slides["slide"]
    has_patches = slide_names.isin(dataset.patches["slide"])
    has_labels = slide_names.isin(dataset.patches.loc[dataset.patches["label"].notna(), "slide"])
    has_blood = dataset.slides["blood_patches"] > 0
    if bloody := slide_names[~has_patches & has_blood].tolist():
        warnings.append(f"Only blood was found on {format_name_list(bloody)}. To keep its patches, use --keep-blood.")
    if doubtful := [name for name in slide_names[has_blood] if dataset.manifest.cells[name].list_review_reasons()]:
        warnings.append(
            f"Cell detection is unreliable on {format_name_list(doubtful)}, so patches that were dropped as blood "
            "may hold cells. Check the pixel size, or use --keep-blood."
        )
    if empty := slide_names[~has_patches & ~has_blood].tolist():
        warnings.append(f"No stained material was found on {format_name_list(empty)}.")
    if unlabeled := slide_names[has_patches & ~has_labels].tolist():
        warnings.append(f"No patch has a label on {format_name_list(unlabeled)}.")
    return warnings
