"""Describe a slide and check that it decodes. The output has no identifiers, so it can go in a bug report."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from thyroscope.progress import Job
from thyroscope.qc.decoding import check_levels, render_contact_sheet
from thyroscope.slides.slide import open_slide
from thyroscope.storage import check_replaceable, write_file

_LIBRARIES = ("napari-thyroscope", "tifffile", "imagecodecs", "simplejpeg", "openslide-bin", "pydicom", "zarr")


def check_slide_job(slide_path: Path, sheet_path: Path | None, *, overwrite: bool) -> Job[tuple[dict[str, Any], Path]]:
    """Decode sample tiles of every level, and save them as a contact sheet.

    Returns:
        The slide's description with the results under "check", and the path of the contact sheet.
    """
    with open_slide(slide_path) as slide:
        checks = yield from check_levels(slide)
        description = slide.describe() | {
            "check": [check.to_dict() for check in checks],
            "versions": {name: version(name) for name in _LIBRARIES},
        }
        # The default name contains the fingerprint, so it can only replace a previous sheet of the same slide.
        overwrite |= sheet_path is None
        sheet_path = sheet_path or Path(f"check-{slide.compute_fingerprint().content[:8]}.png")
    png = render_contact_sheet(checks)
    check_replaceable(sheet_path, png, overwrite)
    write_file(sheet_path, png)
    return description, sheet_path


def format_info(description: dict[str, Any]) -> str:
    """Return a slide's `description`, from `Slide.describe` or `check_slide_job`, as text."""
    lines = [f"Format: {description['format']}"]
    for region_index, region in enumerate(description["regions"]):
        mpp = f"{region['mpp']:g} µm/px" if region["mpp"] else "no pixel size recorded"
        planes = f", {region['planes']} focal planes" if region["planes"] > 1 else ""
        lines.append(
            f"Region {region_index}: {region['height']} × {region['width']} px (height × width), {mpp}{planes}"
        )
        lines.append("  Levels: " + ", ".join(f"{level['height']} × {level['width']}" for level in region["levels"]))
        if region["icc_profile"] != "none":
            lines.append(f"  ICC profile: {region['icc_profile']}")
        for check in (check for check in description.get("check", []) if check["region"] == region_index):
            title = (f"Plane {check['plane']}, level" if planes else "Level") + f" {check['level']}"
            counts = f"{check['decoded']} windows decoded, {check['unscanned']} unscanned"
            lines.append(f"  {title}: {counts}, {len(check['faults'])} damaged tiles")
            lines += [f"    y {error['y']}, x {error['x']}: {error['cause']}" for error in check["faults"]]
    if "versions" in description:
        lines.append(
            "Libraries: " + ", ".join(f"{name} {release}" for name, release in description["versions"].items())
        )
    return "\n".join(lines)
