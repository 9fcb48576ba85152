"""A trained model and its directory: safetensors weights, a JSON manifest, and its test predictions."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import ClassVar, Self

import pandas as pd
import safetensors.torch
from pydantic import PositiveFloat
from torch import nn

from thyroscope.cohorts.identity import get_split_keys
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.patient_record import PatientRecord
from thyroscope.datasets.roles import Role, merge_roles
from thyroscope.errors import FileError
from thyroscope.evaluation.history import EpochMetrics
from thyroscope.host_memory import prefer_huge_pages
from thyroscope.models.backbone import Tensors
from thyroscope.models.color_baseline import ColorBaseline
from thyroscope.models.config import TrainConfig
from thyroscope.models.network import Network
from thyroscope.nuclei.weights import DetectorWeights, load_shipped_weights, load_stored_weights
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.results.decision import SlideRule
from thyroscope.results.result import ModelCard
from thyroscope.settings import Settings
from thyroscope.storage import Manifest, PathLike, compute_digest, wrap_load_errors

_WEIGHTS_FILE, _INT8_FILE, _PREDICTIONS_FILE = "weights.safetensors", "int8.safetensors", "predictions.parquet"
_FOLD_FILE = "fold-{}.safetensors"


class Temperatures(Settings):
    """The divisor of each head's logits."""

    patch: PositiveFloat = 1.0
    bag: PositiveFloat = 1.0
    slide: PositiveFloat = 1.0


class FoldManifest(Settings):
    """The network of one cross-validation fold."""

    temperatures: Temperatures | None
    sha256: str
    """The hash of its weights file."""


class ModelManifest(Manifest):
    """The content of `model.json`. The field names are stored."""

    kind: ClassVar[str] = "model"

    dataset: str
    """The `inputs` digest of the training dataset."""
    classes: tuple[str, ...]
    tiling: TilingConfig
    training: TrainConfig
    temperatures: Temperatures | None
    """None if there was no validation patient."""
    slide_rule: SlideRule | None = None
    has_int8: bool = False
    folds: tuple[FoldManifest, ...] = ()
    """Empty without cross-validation, and in format 1."""
    card: ModelCard = ModelCard()
    roles: dict[str, Role]
    knows_patients: bool
    used_slides: tuple[str, ...] = ()
    """Format 1 only: the fingerprints of the training and validation slides."""
    inherited_patients: tuple[str, ...] = ()
    """Format 1 only: the training and validation patients of the parent model."""
    used_record: PatientRecord = PatientRecord()
    """The training and validation patients of this model and its ancestors."""
    test_record: PatientRecord = PatientRecord()
    """The patients with the role `test`."""
    colour_baseline: ColorBaseline
    history: list[EpochMetrics]

    def get_used_record(self) -> PatientRecord:
        """Return `used_record`, completed from the fields of format 1."""
        ids = [patient for patient, role in self.roles.items() if role != "test" and self.knows_patients]
        return self.used_record.add(ids=[*ids, *self.inherited_patients], fingerprints=self.used_slides)

    def get_test_record(self) -> PatientRecord:
        """Return `test_record`, completed from the fields of format 1."""
        ids = [patient for patient, role in self.roles.items() if role == "test" and self.knows_patients]
        return self.test_record.add(ids=ids)

    def find_used_patients(self, slides: pd.DataFrame) -> set[str]:
        """Return the patients of the slide table `slides` on whom the model or an ancestor was trained or validated."""
        return self.get_used_record().find_patients(slides, self.test_record.fingerprints)

    def find_roles(self, slides: pd.DataFrame) -> dict[str, Role]:
        """Return the model's role for each patient of the slide table `slides` that it recognizes."""

        def get_keys(patient: str) -> set[str]:
            return get_split_keys(patient) if self.knows_patients else {patient}

        roles_by_key = merge_roles((key, role) for patient, role in self.roles.items() for key in get_keys(patient))
        roles = merge_roles(
            (patient, roles_by_key[key])
            for patient in slides["patient"].unique()
            for key in get_keys(patient)
            if key in roles_by_key
        )
        for patient in self.get_test_record().find_patients(slides):
            roles.setdefault(patient, "test")
        for patient in self.find_used_patients(slides):
            roles[patient] = "tune" if roles.get(patient) == "tune" else "train"
        return roles


@dataclass(frozen=True)
class Model:
    """A trained network with its manifest. `classes` lists its classes from least to most severe."""

    manifest: ModelManifest
    network: Network
    predictions: pd.DataFrame
    """The test and out-of-fold predictions."""
    path: Path | None = None
    int8: Tensors | None = None
    detector: DetectorWeights | None = None
    """The cell detector of the training dataset. Format 1 has none."""
    read_fold_file: Callable[[int], bytes] | None = None
    """Returns the weights file for an index of `manifest.folds`. Only an ensemble needs them in memory."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.manifest.classes

    def get_detector(self) -> DetectorWeights:
        """Return the cell detector that the model was trained with, or the shipped one if there was none."""
        return self.detector or load_shipped_weights()

    def load_fold_weights(self, index: int) -> Tensors:
        """Return the weights of `manifest.folds[index]`, as `serialize_fold` selected them."""
        assert self.read_fold_file
        return safetensors.torch.load(self.read_fold_file(index))

    def list_caveats(self) -> list[str]:
        """Return the limitations that apply to every result of this model."""
        manifest = self.manifest
        caveats = []
        if manifest.tiling.mpp is None:
            caveats.append("the model works in raw pixels, as its training slides had no pixel size")
        if manifest.temperatures is None:
            caveats.append("the probabilities are not calibrated, for lack of patients")
        if missing := manifest.card.untaught:
            caveats.append(f"the model was trained on no example of {', '.join(missing)}")
        return caveats + (manifest.slide_rule.list_caveats() if manifest.slide_rule else [])

    def check_compatible(self, dataset: Dataset) -> None:
        """Raise `FileError` unless the patches of `dataset` have the model's size and color space."""
        expected, actual = self.manifest.tiling, dataset.manifest.tiling
        has_same_mpp = expected.mpp is None or math.isclose(expected.mpp, actual.mpp or 0, rel_tol=0.02)
        if not has_same_mpp or (expected.patch_size, expected.bag_side) != (actual.patch_size, actual.bag_side):
            raise FileError(
                f"{dataset.path} was tiled at another size than the model's. Tile it with "
                f"--patch-size {expected.patch_size} --bag-side {expected.bag_side}"
                f"{f' --model-mpp {expected.mpp}' * bool(expected.mpp)}."
            )
        if dataset.manifest.has_icc_profiles and expected.convert_to_srgb != actual.convert_to_srgb:
            option = "--icc" if expected.convert_to_srgb else "--no-icc"
            raise FileError(
                f"{dataset.path} and the model differ in whether ICC color profiles are applied. "
                f"Tile the slides into a new directory with {option}."
            )

    def find_training_patients(self, dataset: Dataset) -> set[str]:
        """Return the patients of `dataset`, excluded slides too, that the model or an ancestor has used."""
        return self.manifest.find_used_patients(dataset.get_all_slides())

    def compute_fingerprint(self) -> str:
        """Return a hash of everything that determines the predictions."""
        fields = self.manifest.model_dump(include={"classes", "tiling", "temperatures", "slide_rule", "has_int8"})
        return compute_digest(hash_weights(self.network), fields)

    def anonymize(self) -> Self:
        """Return a copy without patient, slide or directory names. It recognizes its patients by their hashes."""
        manifest, encoder = self.manifest, self.manifest.training.encoder
        training = manifest.training.model_copy(update={"encoder": encoder and PureWindowsPath(encoder).name})
        # A salt is public, and need only differ between models. One from the weights makes the export reproducible.
        used_record = manifest.get_used_record().hash_ids(hash_weights(self.network))
        changes = {
            "inputs": compute_digest(manifest.inputs, used_record.salt),
            "training": training,
            "roles": {},
            "inherited_patients": (),
            "used_record": used_record,
            "test_record": manifest.get_test_record().hash_ids(used_record.salt),
        }
        return replace(self, manifest=manifest.model_copy(update=changes), predictions=pd.DataFrame(), path=None)

    def save(self, directory: Path) -> None:
        with self.manifest.stage_files(directory) as staging_directory:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()}
            (staging_directory / _WEIGHTS_FILE).write_bytes(safetensors.torch.save(tensors))
            if self.int8:
                (staging_directory / _INT8_FILE).write_bytes(safetensors.torch.save(self.int8))
            for index in range(len(self.manifest.folds)):
                assert self.read_fold_file
                (staging_directory / _FOLD_FILE.format(index + 1)).write_bytes(self.read_fold_file(index))
            if self.detector:
                self.detector.save(staging_directory)
            self.predictions.to_parquet(staging_directory / _PREDICTIONS_FILE)


def serialize_fold(network: Network, is_frozen: bool) -> bytes:
    """Return the weights file of a fold's `network`: what its patch and bag predictions need, less a frozen encoder."""
    skipped = ("novelty.", "slide_head.", *(["backbone."] if is_frozen else []))
    weights = network.state_dict().items()
    return safetensors.torch.save(
        {key: value.cpu().contiguous() for key, value in weights if not key.startswith(skipped)}
    )


def _read_fold_file(directory: Path, manifest: ModelManifest, index: int) -> bytes:
    with wrap_load_errors(path := directory / _FOLD_FILE.format(index + 1)):
        content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest.folds[index].sha256:
        raise FileError(f"{path} is damaged or belongs to another model. Restore it, or train the model again.")
    return content


def hash_weights(module: nn.Module) -> str:
    hasher = hashlib.sha256()
    for tensor in module.state_dict().values():
        hasher.update(tensor.cpu().contiguous().numpy().tobytes())
    return hasher.hexdigest()[:16]


def load_model(path: PathLike) -> Model:
    """Load the model in the directory `path`. Loading runs no stored code and downloads nothing."""
    prefer_huge_pages()
    directory = Path(path)
    manifest = ModelManifest.read(directory)
    with wrap_load_errors(directory / _WEIGHTS_FILE):
        network = Network(manifest.training.architecture, len(manifest.classes))
        network.load_state_dict(safetensors.torch.load((directory / _WEIGHTS_FILE).read_bytes()))
    int8 = None
    if manifest.has_int8:
        with wrap_load_errors(directory / _INT8_FILE):
            int8 = safetensors.torch.load((directory / _INT8_FILE).read_bytes())
    detector = load_stored_weights(directory, manifest.tiling.detector) if manifest.tiling.detector else None
    with wrap_load_errors(directory / _PREDICTIONS_FILE):
        predictions = pd.read_parquet(directory / _PREDICTIONS_FILE)
    read_fold_file = partial(_read_fold_file, directory.absolute(), manifest)
    return Model(manifest, network.eval(), predictions, directory, int8, detector, read_fold_file)


def resolve_model(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else load_model(model)
