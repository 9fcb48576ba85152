"""Turn an open slide into a `CellResult`, without a model."""

from dataclasses import astuple, replace
from pathlib import Path

from thyroscope.backends.device import Device
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.errors import FileError, MissingPixelSizeError
from thyroscope.geometry import ViewCenterCallback
from thyroscope.inference.detector import CellDetector
from thyroscope.inference.pipeline import PatchPipeline
from thyroscope.inference.slides import record_slide
from thyroscope.nuclei.analysis import MAX_DETECTION_MPP
from thyroscope.nuclei.outlines import DETECTOR_MPP
from thyroscope.nuclei.weights import DetectorWeights
from thyroscope.nuclei.windows import compute_detector_scale
from thyroscope.preprocessing.background import check_brightfield
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.progress import Job
from thyroscope.results.cell_result import CellManifest, CellResult, load_cell_result
from thyroscope.results.journal import Journal, ResultBatch
from thyroscope.results.result import build_slide_fields
from thyroscope.slides.slide import Slide
from thyroscope.storage import Fingerprint, compute_digest


def check_detectable(slide: Slide) -> None:
    """Raise `FileError` unless `slide` is brightfield and has a pixel size at which nuclei can be found."""
    check_brightfield(slide)
    for region in slide.each_region():
        if region.mpp is None:
            raise MissingPixelSizeError(
                f"{slide.path} records no pixel size, which cell detection requires. Give its pixel size (--mpp)."
            )
        if region.mpp > MAX_DETECTION_MPP:
            raise FileError(
                f"{slide.path} has {region.mpp:g} µm pixels, and cell detection requires {MAX_DETECTION_MPP:g} µm "
                "or less. Check the pixel size (--mpp), or rescan it."
            )


class CellFinder:
    """The detector `weights` prepared on `device`. It implements `SlideProcessor` of `workflows/slide_outputs.py`."""

    manifest_type = CellManifest

    def __init__(self, weights: DetectorWeights, device: Device) -> None:
        self._fingerprint = weights.fingerprint
        self._pipeline = PatchPipeline(device.torch, CellDetector(weights, device.torch))
        self._device = device

    def create_tiler(self, slide: Slide) -> SlideTiler:
        check_detectable(slide)
        mpp = compute_detector_scale(slide) * (slide.mpp or DETECTOR_MPP)
        return SlideTiler(slide, TilingConfig(mpp=mpp), allow_coarse=True)

    def compute_inputs_digest(self, slide: Slide, fingerprint: Fingerprint) -> str:
        return compute_digest(astuple(fingerprint), [region.mpp for region in slide.each_region()], self._fingerprint)

    def process_slide(
        self,
        slide: Slide,
        tiler: SlideTiler,
        fingerprint: Fingerprint,
        *,
        get_view_center: ViewCenterCallback | None,
        journal: Journal | None,
    ) -> Job[CellResult]:
        records = yield from record_slide(
            self._pipeline,
            tiler,
            ResultBatch.from_bags,
            stage=f"Detecting cells in {slide.path.name}",
            get_view_center=get_view_center,
            journal=journal,
        )
        cells = self._pipeline.assemble_cells(tiler, records.cells)
        assert cells
        manifest = CellManifest(
            inputs=self.compute_inputs_digest(slide, fingerprint),
            **build_slide_fields(slide, fingerprint),
            device=self._device.name,
            cells=cells.summary,
        )
        return CellResult(**vars(cells), manifest=manifest, unread=records.build_unreadable_table())

    def load_output(self, directory: Path) -> CellResult:
        return load_cell_result(directory)

    def update_output(self, output: CellResult, slide_input: SlideInput) -> CellResult:
        return replace(output, manifest=output.manifest.model_copy(update={"slide": str(slide_input.path.resolve())}))
