"""Train on slide labels alone, on synthetic smears whose neoplastic focus is 1 to 5% of the cells, and test on others.

All outputs are kept in OUT, so a second run resumes. Its `annotated.csv` lists the cohort with its true outlines.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import thyroscope
from thyroscope.arrays import Indices
from thyroscope.classes import NEEDS_REVIEW, NONDIAGNOSTIC
from thyroscope.results.result import Result
from thyroscope.synthetic.smears import SQUARE_SIZE
from thyroscope.workflows.demo.smears import save_smear

GRID_SIZE = 5
LABELS = ["II", "VI", "IV", "II", "VI", "I", "II", "VI", "IV"]
NEOPLASTIC = ("IV", "VI")


def write_case(path: Path, label: str, seed: int) -> Indices | None:
    """Write a smear of the category `label`, and return the grid row and column of its focus, if it has one."""
    rng = np.random.default_rng([1, seed])
    other_groups = [NONDIAGNOSTIC] * 8 + [""] * 16 if label == NONDIAGNOSTIC else ["II"] * 20 + [NONDIAGNOSTIC] * 4
    layout = rng.permutation([*other_groups, label if label in NEOPLASTIC else ""]).reshape(GRID_SIZE, GRID_SIZE)
    radii = rng.integers(80, 200, layout.shape)
    focus_fraction = rng.uniform(0.01, 0.05)
    is_focus = np.isin(layout, NEOPLASTIC)
    radii[is_focus] = np.sqrt(focus_fraction / (1 - focus_fraction) * np.square(radii[layout == "II"]).sum())
    if not path.exists():
        save_smear(path, layout.tolist(), seed, radii=radii.tolist())
        # Next to the slide, the annotations would be used for training.
        path.with_suffix(".geojson").rename(path.with_name(f"outlines-{path.stem}.geojson"))
    return next(iter(np.argwhere(is_focus)), None)


def evaluate_case(result: Result, label: str, focus: Indices | None) -> dict[str, object]:
    """Return a table row that compares `result` with the slide's true `label` and `focus`."""
    patches = result.patches
    cell_patches = patches[patches["label"] != NONDIAGNOSTIC]
    positives = patches[patches["label"].isin(NEOPLASTIC)]
    is_on_focus = (positives[["y", "x"]] // SQUARE_SIZE == focus).all(axis=1) if focus is not None else False
    on_focus_count = int(np.sum(is_on_focus))
    return {
        "label": label,
        "category": result.category,
        "majority": cell_patches["label"].mode().iloc[0] if len(cell_patches) else NONDIAGNOSTIC,
        "focus detected": bool((is_on_focus & (positives["label"] == label)).any()),
        "positive on the focus": on_focus_count,
        "positive elsewhere": len(positives) - on_focus_count,
        "patches": len(patches),
        "reason": result.reasons[0],
    }


def print_summary(table: pd.DataFrame) -> None:
    classified = table[table["category"] != NEEDS_REVIEW]
    neoplastic = table[table["label"].isin(NEOPLASTIC)]
    correct_count = (classified["category"] == classified["label"]).sum()
    print(table.loc[table["category"] != table["label"], ["label", "category", "reason"]].to_string())
    for column in ("category", "majority"):
        print(pd.crosstab(table["label"], table[column]), end="\n\n")
    print(f"Auto-classified: {len(classified)} of {len(table)}. Correct: {correct_count}.")
    print(f"Correct by majority voting: {(table['majority'] == table['label']).sum()}.")
    print(f"Foci detected: {neoplastic['focus detected'].sum()} of {len(neoplastic)}.")
    print(table[["positive on the focus", "positive elsewhere", "patches"]].sum().to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--slides", type=int, default=36, help="the number of cohort slides, and of test slides")
    parser.add_argument("--first-seed", type=int, default=0, help="the seed of the first cohort slide")
    parser.add_argument("--first-unseen", type=int, default=1000, help="the seed of the first test slide")
    parser.add_argument("--widths")
    parser.add_argument("--encoder")
    options = parser.parse_args()
    directory = options.output_directory
    model_name = options.encoder or options.widths or "default"
    labels = [LABELS[index % len(LABELS)] for index in range(options.slides)]
    cohort = []
    for seed, label in enumerate(labels, start=options.first_seed):
        write_case(directory / f"{seed}.tif", label, seed)
        cohort.append((f"{seed}.tif", f"P{seed}", label, f"outlines-{seed}.geojson"))
    table = pd.DataFrame(cohort, columns=["slide", "patient", "label", "annotations"])
    table.to_csv(directory / "annotated.csv", index=False)
    table.drop(columns="annotations").to_csv(directory / "cohort.csv", index=False)
    dataset = thyroscope.tile(directory / "cohort.csv", directory / "dataset")
    model = thyroscope.train(dataset, directory / model_name, widths=options.widths, encoder=options.encoder)
    rows = []
    for seed, label in enumerate(labels, start=options.first_unseen):
        path = directory / "unseen" / f"{seed}.tif"
        focus = write_case(path, label, seed)
        result = thyroscope.predict(path, model, out=directory / f"{model_name}-results")
        rows.append(evaluate_case(result, label, focus))
    print_summary(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
