"""Turn an open slide into a `Result` with one model."""

from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from thyroscope.backends.device import Device
from thyroscope.classes import NEEDS_REVIEW
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.errors import UsageError
from thyroscope.geometry import ViewCenterCallback
from thyroscope.inference.detector import CellDetector
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.ensemble import Ensemble
from thyroscope.inference.pipeline import PatchPipeline
from thyroscope.inference.slides import predict_batch, record_slide
from thyroscope.models.model import Model
from thyroscope.nuclei.cells import count_nuclei_in_patches, locate_in_patches
from thyroscope.nuclei.weights import DetectorWeights
from thyroscope.preprocessing.background import check_brightfield
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.progress import Job, Progress, StreamingJob
from thyroscope.results.columns import PartialResult, build_labeled_table
from thyroscope.results.decision import decide_slide_category
from thyroscope.results.embeddings import Embeddings
from thyroscope.results.group_classes import classify_groups, count_group_nuclei
from thyroscope.results.journal import Journal, ResultBatch
from thyroscope.results.reasons import Evidence, Reason
from thyroscope.results.result import (
    Result,
    ResultManifest,
    ResultSpec,
    build_slide_fields,
    describe_unreadable,
    load_result,
)
from thyroscope.slides.slide import Slide
from thyroscope.storage import Fingerprint, compute_digest


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    """The arguments of `thyroscope.predict` that have these names, with the detector's weights loaded."""

    precision: str = "auto"
    detector: DetectorWeights | None = None
    cells: bool = True
    ensemble: bool = False
    allow_coarse: bool = False


class SlidePredictor:
    """A `model` prepared on `device`. It implements `SlideProcessor` of `workflows/slide_outputs.py`."""

    manifest_type = ResultManifest

    def __init__(self, model: Model, device: Device, options: PredictionOptions) -> None:
        if options.detector and not options.cells:
            raise UsageError("--detector has no effect with --no-cells. Remove one of them.")
        self.model_fingerprint = model.compute_fingerprint()
        self._model = model
        self._device = device
        self._options = options
        self._requested_precision = options.precision.lower()
        self._engine = InferenceEngine(
            model.network, device.torch, model.manifest.temperatures, precision=options.precision, int8=model.int8
        )
        self._ensemble = Ensemble.from_model(model, device.torch, options.precision) if options.ensemble else None
        weights = options.detector or model.get_detector()
        self._other_detectors = [] if weights == model.get_detector() else [weights.fingerprint]
        detector = CellDetector(weights, device.torch, self._requested_precision == "fp32") if options.cells else None
        self._pipeline = PatchPipeline(device.torch, detector)
        self._candidate_count = 0.0

    def create_tiler(self, slide: Slide) -> SlideTiler:
        check_brightfield(slide)
        return SlideTiler(slide, self._model.manifest.tiling, self._options.allow_coarse)

    def compute_inputs_digest(self, slide: Slide, fingerprint: Fingerprint) -> str:
        mpps = [region.mpp for region in slide.each_region()]
        detectors = self._other_detectors if self._options.cells else [None]
        folds = [fold.model_dump() for fold in self._model.manifest.folds if self._ensemble]
        return compute_digest(
            astuple(fingerprint), mpps, self.model_fingerprint, self._requested_precision, *detectors, *folds
        )

    def process_slide(
        self,
        slide: Slide,
        tiler: SlideTiler,
        fingerprint: Fingerprint,
        *,
        get_view_center: ViewCenterCallback | None,
        journal: Journal | None,
    ) -> StreamingJob[ResultSpec | PartialResult, Result]:
        """Classify every patch and bag of `slide`. `update_output` then decides its category."""
        model, architecture = self._model, self._model.manifest.training.architecture
        engine, ensemble = yield from self._prepare_engines(tiler)
        spec = ResultSpec(
            grids=tiler.grids,
            classes=model.classes,
            has_patch_head=architecture.has_patch_head,
            has_bag_head=architecture.has_bag_head,
            is_ensemble=ensemble is not None,
        )
        records = yield from record_slide(
            self._pipeline,
            tiler,
            partial(predict_batch, engine, ensemble, spec),
            stage=f"Predicting {slide.path.name}",
            spec=spec,
            get_view_center=get_view_center,
            journal=journal,
        )
        patches, bags = _build_sorted_tables(records, model.classes)
        cells = self._pipeline.assemble_cells(tiler, records.cells)
        probabilities = None
        if engine.heads.has_slide_head and len(bags):
            embeddings, logits = records.bag_embeddings[bags.index], records.bag_logits[bags.index]
            probabilities = softmax(engine.heads.compute_slide_logits(embeddings, logits, model.classes)).tolist()
        manifest = ResultManifest(
            inputs=self.compute_inputs_digest(slide, fingerprint),
            **build_slide_fields(slide, fingerprint),
            model_fingerprint=self.model_fingerprint,
            model_card=model.manifest.card,
            tiling=model.manifest.tiling,
            layout=spec,
            device=self._device.name,
            precision=engine.precision,
            probabilities=probabilities,
            category="",
            reasons=[],
            cells=cells.summary if cells else None,
            has_embeddings=True,
            blood_patch_count=int(records.blood_counts.sum()),
        )
        patch_embeddings, patches = records.patch_embeddings[patches.index], patches.reset_index(drop=True)
        result = Result(manifest, patches, bags.reset_index(drop=True), records.build_unreadable_table())
        if not cells:
            return replace(result, embeddings=Embeddings(patch_embeddings, patch_embeddings[:0]))
        positions = locate_in_patches(cells.nuclei, patches)
        patches["nucleus_count"] = count_nuclei_in_patches(positions, len(patches))
        counts = count_group_nuclei(cells, positions, len(patches))
        cells = classify_groups(cells, result.get_patch_predictions(), counts, model.classes)
        return replace(result, cells=cells, embeddings=Embeddings.from_patches(patch_embeddings, counts))

    def load_output(self, directory: Path) -> Result:
        return load_result(directory)

    def update_output(self, result: Result, /, slide_input: SlideInput) -> Result:
        """Return `result` with its category and reasons, its paths, and its patient and specimen if they are known."""
        model, patches = self._model, result.get_patch_predictions()
        probabilities = np.array(result.manifest.probabilities) if result.manifest.probabilities else None
        category, reasons = decide_slide_category(
            model.classes,
            probabilities,
            model.manifest.slide_rule,
            patches,
            result.manifest.cells,
            describe_unreadable(result.unread),
        )
        if not self._options.cells and model.manifest.tiling.drops_blood:
            category = NEEDS_REVIEW
            text = "cell detection was skipped, so blood was classified, on which the model was not trained"
            reasons.insert(0, Reason(text=text))
        caveats = model.list_caveats()
        if self._other_detectors and model.manifest.tiling.drops_blood:
            caveats.append("the model was trained with another cell detector")
        provenance = {
            "slide": slide_input.path.resolve(),
            "model": model.path and model.path.resolve(),
            "patient": slide_input.patient,
            "specimen": slide_input.specimen,
        }
        known = {name: str(value) for name, value in provenance.items() if value}
        reasons += [Reason(text=text, evidence=Evidence.MODEL, requires_review=False) for text in caveats]
        texts = [reason.text for reason in reasons]
        update = {"category": category, "reasons": texts, "reason_details": tuple(reasons), **known}
        return replace(result, manifest=result.manifest.model_copy(update=update))

    def _prepare_engines(self, tiler: SlideTiler) -> Job[tuple[InferenceEngine, Ensemble | None]]:
        """Return the engines for one slide. The first is compiled once the slides so far are enough to repay it."""
        get_sample = cache(partial(self._pipeline.sample_patches, tiler))
        engine = self._engine.validate_precision(get_sample)
        self._candidate_count += tiler.candidate_count
        if self._candidate_count >= self._pipeline.profile.min_compiled_patch_count and get_sample():
            yield Progress("Compiling the network", 0, 1)
            encoder = engine.encoder.get_kernel(tiler.tiling.patch_size, engine.precision)
            self._pipeline.compile_kernels(tiler, get_sample(), encoder)
        return engine, self._ensemble and self._ensemble.validate_precision(get_sample)


def _build_sorted_tables(records: ResultBatch, classes: tuple[str, ...]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the patch and bag tables in row-major order. Each index still refers to `records`."""
    bags = build_labeled_table(records.bags, classes).sort_values(["region", "y", "x"])
    patches = build_labeled_table(records.patches, classes)
    patches["bag"] = bags.index.argsort()[patches["bag"]]
    return patches.sort_values(["bag", "y", "x"]), bags
