"""The Tile page: set the tissue threshold and patch geometry, then build and curate the dataset."""

from functools import partial

from magicgui.widgets import CheckBox, ComboBox, SpinBox

from thyroscope.datasets.dataset import Dataset
from thyroscope.plugin.pages.detector import DetectorSelector
from thyroscope.plugin.pages.preview import ThresholdPreview
from thyroscope.plugin.pages.threshold import ThresholdFields
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.views.curation import CurationView
from thyroscope.plugin.views.patients import ensure_patient_ids
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import (
    create_button,
    create_form,
    create_label,
    create_limit_field,
    create_mpp_field,
    create_row,
)
from thyroscope.plugin.widgets.navigation import Page
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.workflows.project.detector import is_dropping_blood
from thyroscope.workflows.project.tiling import get_effective_tiling, tile_project_job

_PATCH_SIZES = 32, 64, 128, 224, 256, 384, 512


class TilePage(Page):
    def __init__(self, context: PanelContext) -> None:
        super().__init__(PageName.TILE)
        self._context = context
        self._project_state = context.project_state
        self._is_loading_settings = False
        defaults = TilingConfig()
        self.threshold_fields = ThresholdFields()
        self.patch_size_field = ComboBox(label="Patch size, px", choices=_PATCH_SIZES, value=defaults.patch_size)
        self.bag_side_field = SpinBox(label="Bag width, patches", value=defaults.bag_side, min=1, max=8)
        self.model_mpp_field = create_mpp_field(
            label="Model pixel size", unset_text="cohort median", tooltip="Slides are resampled to this pixel size."
        )
        self.max_patches_field = create_limit_field(
            "Patches a slide", "all", maximum=10**6, step=500, tooltip="A limit. Annotated patches are kept first."
        )
        self.allow_coarse_checkbox = CheckBox(
            text="Allow coarse slides", tooltip="Accept pixels more than twice the model's pixel size."
        )
        self.drop_blood_checkbox = CheckBox(
            text="Drop blood",
            value=True,
            tooltip="Drop the patches in which the cell detector finds only blood. The paper's rule keeps them.",
        )
        self.detector_selector = DetectorSelector(context)
        self.preview = ThresholdPreview(context, self._get_preview_tiling)
        self.build_button = create_button("Build dataset")
        self.curate_button = create_button("Curate…", "Inspect the patches, and drop or relabel them.")
        self.summary_label = create_label()
        self.curation_view = CurationView(context)
        advanced_fields = [
            self.threshold_fields.recipe_field,
            self.threshold_fields.min_stained_field,
            self.patch_size_field,
            self.bag_side_field,
            self.model_mpp_field,
            self.max_patches_field,
        ]
        self.set_widgets(
            [
                create_label("Background is dropped. Check that no cells are lost."),
                create_form(self.threshold_fields.cutoff_field),
                self.preview,
                self.drop_blood_checkbox,
                self.detector_selector,
                create_row(self.build_button, self.curate_button),
                self.summary_label,
            ],
            advanced=[create_form(*advanced_fields), self.allow_coarse_checkbox],
        )
        for field in (self.threshold_fields.cutoff_field, *advanced_fields, self.allow_coarse_checkbox):
            field.changed.connect(context.message_log.catch_errors(self._on_settings_changed))
        self.detector_selector.combo_box.activated.connect(self.preview.schedule_update)
        self.drop_blood_checkbox.changed.connect(context.message_log.catch_errors(self._on_drop_blood_changed))
        self.detector_selector.changed.connect(self.preview.schedule_update)
        context.job_bar.connect_button(self.build_button, partial(self._build_dataset, opens_curation=False))
        context.job_bar.connect_button(self.curate_button, partial(self._build_dataset, opens_curation=True))
        context.project_state.project_changed.connect(self._load_settings)
        context.navigator.changed.connect(lambda: self.preview.set_active(context.navigator.is_page_visible(self.name)))

    def _get_tiling(self) -> TilingConfig:
        """Return the fields' values. The project's choice about blood is kept unless the threshold rule changes."""
        threshold = self.threshold_fields.get_threshold()
        if project := self._project_state.project:
            saved = project.settings.tiling
            drops_blood = saved.drops_blood if saved.threshold.rule == threshold.rule else None
        else:
            drops_blood = self.drop_blood_checkbox.value
        return TilingConfig(
            patch_size=self.patch_size_field.value,
            mpp=self.model_mpp_field.value or None,
            threshold=threshold,
            bag_side=self.bag_side_field.value,
            drops_blood=drops_blood,
        )

    def _get_preview_tiling(self) -> TilingConfig:
        """Return the project's tiling if the current slide is in the project, or else the fields' values."""
        project = self._project_state.project
        return get_effective_tiling(project) if project and self._project_state.get_slide_name() else self._get_tiling()

    def _on_settings_changed(self) -> None:
        if (project := self._project_state.project) and not self._is_loading_settings:
            project.update_settings(
                tiling=self._get_tiling(),
                max_patches=int(self.max_patches_field.value) or None,
                allow_coarse=self.allow_coarse_checkbox.value,
            )
        self._update_drop_blood_checkbox()
        self.preview.schedule_update()

    def _on_drop_blood_changed(self) -> None:
        if project := self._project_state.project:
            tiling = project.settings.tiling.model_copy(update={"drops_blood": self.drop_blood_checkbox.value})
            project.update_settings(tiling=tiling)
        self.preview.schedule_update()

    def _update_drop_blood_checkbox(self) -> None:
        """Display whether tiling would drop blood, without saving that as the user's choice."""
        project = self._project_state.project
        recipe = self.threshold_fields.get_threshold().recipe
        checkbox = self.drop_blood_checkbox
        if project or checkbox.enabled != recipe.drops_blood:
            with checkbox.changed.blocked():
                checkbox.value = is_dropping_blood(project) if project else recipe.drops_blood
        checkbox.enabled = recipe.drops_blood

    def _load_settings(self) -> None:
        """Fill the fields from the project's settings, without saving them back."""
        settings = self._project_state.require_project().settings
        self._is_loading_settings = True
        self.threshold_fields.set_threshold(settings.tiling.threshold)
        self.patch_size_field.choices = sorted({*_PATCH_SIZES, settings.tiling.patch_size})
        self.patch_size_field.value = settings.tiling.patch_size
        self.bag_side_field.value = settings.tiling.bag_side
        self.model_mpp_field.value = settings.tiling.mpp or 0
        self.max_patches_field.value = settings.max_patches or 0
        self.allow_coarse_checkbox.value = settings.allow_coarse
        self._is_loading_settings = False
        self._update_drop_blood_checkbox()
        self.summary_label.clear()

    def _build_dataset(self, opens_curation: bool) -> None:
        device = self._context.device_selector.requested_device
        create_job = partial(tile_project_job, self._project_state.require_project(), device)

        def on_done(dataset: Dataset) -> None:
            self.summary_label.setText(dataset.format_summary())
            self._project_state.status_changed.emit()
            if opens_curation:
                self.curation_view.open(dataset)

        ensure_patient_ids(self._context, lambda: self._context.job_bar.start(create_job, on_done=on_done))
