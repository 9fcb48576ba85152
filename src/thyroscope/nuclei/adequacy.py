"""A slide's cell counts and areas, its adequacy, and the reasons to distrust them."""

from collections.abc import Iterator

from thyroscope.settings import Settings

MIN_ADEQUATE_GROUP_COUNT = 6
MIN_ADEQUATE_NUCLEUS_COUNT = 10
ADEQUACY_CAVEAT = "The detector does not tell follicular cells from other nucleated cells."
MAX_RELIABLE_MPP = 1.02
# The area of about 25 cells. A smaller doubtful area is disregarded.
_MIN_DOUBTFUL_AREA_MM2 = 0.004
_MAX_UNFAMILIAR_FRACTION = 0.15
_MAX_UNRESOLVED_FRACTION = 0.3
_MAX_AMBIGUOUS_FRACTION = 0.2
_MAX_DOUBTFUL_FRACTION = 0.4
_MAX_POORLY_SEEN_FRACTION = 0.5


class CellSummary(Settings):
    """The totals of one slide."""

    detector: str
    """The fingerprint of the detector."""
    mpp: float
    """The largest pixel size of the slide's scan regions, in µm."""
    nucleus_count: int
    well_seen_count: int
    """The number of nuclei that are not blurred, obscured or unfamiliar."""
    group_count: int
    adequate_group_count: int
    """The number of groups with at least `MIN_ADEQUATE_NUCLEUS_COUNT` well-seen nuclei."""
    cell_area_mm2: float
    blood_area_mm2: float
    acellular_area_mm2: float
    """Colloid, precipitate, crushed nuclei and ink."""
    unfamiliar_area_mm2: float
    """Material whose color or scale is unlike a Romanowsky or Pap smear."""
    unresolved_area_mm2: float
    """Cell material in which no nuclei were found."""
    ambiguous_area_mm2: float = 0
    """Material that could be more than one of cell, blood and acellular stain."""
    doubtful_count: int = 0
    """The number of possible nuclei that scored too low to be counted."""

    @property
    def is_adequate(self) -> bool:
        """Whether the slide has the six groups of ten well-seen cells that the Bethesda system requires."""
        return self.adequate_group_count >= MIN_ADEQUATE_GROUP_COUNT

    def describe_adequacy(self) -> str:
        """Return a phrase such as "adequate: 9 cell groups with 10 or more well-seen nuclei (6 required)"."""
        noun = "cell group" if self.adequate_group_count == 1 else "cell groups"
        return (
            f"{'adequate' if self.is_adequate else 'low cellularity'}: {self.adequate_group_count} {noun} with "
            f"{MIN_ADEQUATE_NUCLEUS_COUNT} or more well-seen nuclei ({MIN_ADEQUATE_GROUP_COUNT} required)"
        )

    def format_counts(self) -> str:
        """Return the numbers of nuclei and groups and the areas of blood and acellular stain, as labeled sentences."""
        return (
            f"Nuclei: {self.nucleus_count}. Cell groups: {self.group_count}. Blood: {self.blood_area_mm2:.3f} mm². "
            f"Acellular stain: {self.acellular_area_mm2:.3f} mm²."
        )

    def list_review_reasons(self) -> list[str]:
        """Return each sign that the slide is outside the detector's range, so that its counts are unreliable."""
        return [f"cell detection is unreliable: {cause}" for cause in self._describe_doubts()]

    def _describe_doubts(self) -> Iterator[str]:
        if self.mpp > MAX_RELIABLE_MPP:
            yield f"pixels of {self.mpp:.2g} µm are too coarse"
        material_area = self.cell_area_mm2 + self.blood_area_mm2 + self.acellular_area_mm2
        if self.unfamiliar_area_mm2 > max(_MAX_UNFAMILIAR_FRACTION * material_area, _MIN_DOUBTFUL_AREA_MM2):
            fraction = self.unfamiliar_area_mm2 / material_area
            yield f"{fraction:.0%} of the material has an unfamiliar color or scale (check the stain and pixel size)"
        if self.unresolved_area_mm2 > max(_MAX_UNRESOLVED_FRACTION * self.cell_area_mm2, _MIN_DOUBTFUL_AREA_MM2):
            yield f"no nuclei are resolved in {self.unresolved_area_mm2 / self.cell_area_mm2:.0%} of the cellular area"
        is_ambiguous = self.ambiguous_area_mm2 > max(_MAX_AMBIGUOUS_FRACTION * material_area, _MIN_DOUBTFUL_AREA_MM2)
        candidate_count = self.nucleus_count + self.doubtful_count
        if is_ambiguous and self.doubtful_count > _MAX_DOUBTFUL_FRACTION * candidate_count:
            yield (
                f"{self.ambiguous_area_mm2 / material_area:.0%} of the material and {self.doubtful_count} of "
                f"{candidate_count} possible nuclei are ambiguous (check the preparation and pixel size)"
            )
        poorly_seen_count = self.nucleus_count - self.well_seen_count
        if poorly_seen_count > max(_MAX_POORLY_SEEN_FRACTION * self.nucleus_count, MIN_ADEQUATE_NUCLEUS_COUNT):
            yield f"{poorly_seen_count} of {self.nucleus_count} nuclei are blurred, obscured or unfamiliar"
