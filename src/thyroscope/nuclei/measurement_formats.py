"""How the measurements of a cell group are titled and formatted, in the panel and in every report."""

from typing import NamedTuple


class MeasurementFormat(NamedTuple):
    title: str
    format_spec: str
    unit: str = ""

    @property
    def heading(self) -> str:
        """The title with the unit, for a table column or an axis."""
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def format_with_unit(self, value: float) -> str:
        return f"{value:{self.format_spec}} {self.unit}".rstrip()


MORPHOLOGY_FORMATS = {
    "nuclear_area_um2": MeasurementFormat("Nuclear area", ".0f", "µm²"),
    "nuclear_area_cv": MeasurementFormat("Area CV", ".0%"),
    "elongation": MeasurementFormat("Elongation", ".2f"),
    "irregularity": MeasurementFormat("Irregularity", ".3f"),
    "chromatin_density": MeasurementFormat("Chromatin OD", ".2f"),
    "crowding": MeasurementFormat("Crowding", ".2f"),
}
"""By column of the groups table."""
GROUP_FORMATS = {
    "nucleus_count": MeasurementFormat("Nuclei", ",.0f"),
    "well_seen_count": MeasurementFormat("Well seen", ",.0f"),
    **MORPHOLOGY_FORMATS,
}
