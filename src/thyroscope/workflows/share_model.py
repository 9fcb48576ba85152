"""Write a de-identified copy of a model. It has known examples, and so pixels, only on request."""

import shutil
from dataclasses import replace
from pathlib import Path

from thyroscope.embeddings.examples import SHARED_EXAMPLES_DIRECTORY, ExamplesManifest
from thyroscope.errors import OverwriteRequiredError, UsageError
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.models.model import Model
from thyroscope.progress import Job, LogMessage
from thyroscope.storage import PathLike, wrap_os_errors
from thyroscope.workflows.known_examples import load_examples_job
from thyroscope.workflows.pseudonyms import pseudonymize_columns


def share_model_job(
    model: Model, output_directory: Path, examples_dataset: PathLike | None, device: str, *, overwrite: bool
) -> Job[None]:
    if model.path and model.path.resolve() == output_directory.resolve():
        raise UsageError(
            f"Exporting to {output_directory} would remove the patients' roles from the model itself. "
            "Choose another directory."
        )
    anonymized = model.anonymize()
    is_current = anonymized.manifest.is_current(output_directory, anonymized.manifest.inputs, overwrite)
    examples_directory = output_directory / SHARED_EXAMPLES_DIRECTORY
    examples = (yield from load_examples_job(model, examples_dataset, device)) if examples_dataset else None
    if not examples and ExamplesManifest.get_path(examples_directory).exists():
        if not overwrite:
            raise OverwriteRequiredError(output_directory, "holds known examples, which are patients' pixels")
        with wrap_os_errors(examples_directory):
            shutil.rmtree(examples_directory)
    if not is_current:
        with anonymized.manifest.claim_directory(output_directory):
            anonymized.save(output_directory)
    if examples:
        table = pseudonymize_columns(examples.table, examples.table["fingerprint"]).drop(columns=LOCATION_COLUMNS)
        replace(examples, table=table).save(examples_directory)
        yield LogMessage(f"{examples_directory} holds {len(table)} images of patients' cells.", warning=True)
