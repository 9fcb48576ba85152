"""Choose the cell detector of a dataset, and whether it drops patches of blood alone."""

from pathlib import Path

from thyroscope.datasets.dataset import DatasetManifest
from thyroscope.errors import UsageError
from thyroscope.nuclei.weights import DetectorWeights, load_detector_weights, load_stored_weights
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.storage import PathLike


def resolve_detector(
    tiling: TilingConfig, detector_path: PathLike | None, dataset_directory: Path
) -> tuple[TilingConfig, DetectorWeights | None]:
    """Return `tiling` with its `detector` and `drops_blood` decided, and that detector's weights.

    Unless the user chooses otherwise, both stay as in a comparable dataset in `dataset_directory`, so that adding a
    slide does not change the patches of the others. A format-1 dataset therefore remains without a detector.
    """
    recipe = tiling.threshold.recipe
    if tiling.drops_blood and not recipe.drops_blood:
        raise UsageError(f"The recipe '{recipe.name}' never drops blood. Omit --drop-blood, or use the default recipe.")
    manifest = DatasetManifest.find(dataset_directory)
    is_comparable = manifest and manifest.tiling.mpp and manifest.tiling.threshold.rule == tiling.threshold.rule
    previous = manifest.tiling if manifest and is_comparable else None
    is_default = detector_path is None and tiling.drops_blood is None
    if previous and not previous.detector and is_default:
        return tiling.model_copy(update={"detector": None}), None
    if previous and previous.detector and detector_path is None:
        weights = load_stored_weights(dataset_directory, previous.detector)
    else:
        weights = load_detector_weights(detector_path)
    default = previous.drops_blood if previous and previous.detector else recipe.drops_blood
    drops_blood = default if tiling.drops_blood is None else tiling.drops_blood
    return tiling.model_copy(update={"detector": weights.fingerprint, "drops_blood": drops_blood}), weights
