"""Install the last commit into a new environment outside the checkout, run the demo there, and open the panel."""

import argparse
import shutil
import tempfile
from pathlib import Path

from environment import BIN, PYTHON, QT_PACKAGES, ROOT, XVFB_PACKAGES, create_environment, install_system_packages, run

OPEN_PANEL_SCRIPT = """
import napari, npe2, qtpy
viewer = napari.Viewer()
assert "napari-thyroscope" in [manifest.name for manifest in npe2.PluginManager.instance().iter_manifests()]
viewer.open("demo/unseen.ome.tif", plugin="napari-thyroscope")
panel = viewer.window.add_plugin_dock_widget("napari-thyroscope", "Panel")[1]
assert panel.viewer_state.slide
viewer.close()
print("The panel opened, under", qtpy.API_NAME)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", choices=["wheel", "git"], default="wheel")
    parser.add_argument("--qt", choices=["qt", "pyside"], default="qt", help="PyQt6 or PySide6")
    parser.add_argument("--keep", type=Path, help="a new directory to work in, which is kept")
    options = parser.parse_args()
    install_system_packages(QT_PACKAGES + XVFB_PACKAGES)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (options.keep or Path(temporary_directory, "검사실 1")).absolute()
        work_directory.mkdir()
        bin_directory = work_directory / "venv" / BIN.name
        python = bin_directory / PYTHON.name
        create_environment(bin_directory.parent)
        source = f"git+{ROOT.as_uri()}"
        if options.source == "wheel":
            run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", work_directory, source)
            source = next(work_directory.glob("*.whl")).as_uri()
        run(python, "-m", "pip", "install", "--quiet", f"napari-thyroscope[{options.qt}] @ {source}")
        run(bin_directory / "thyroscope", "--version", cwd=work_directory)
        run(bin_directory / "thyroscope", "demo", "demo", "--no-view", cwd=work_directory)
        run(*["xvfb-run", "-a"] * bool(shutil.which("xvfb-run")), python, "-c", OPEN_PANEL_SCRIPT, cwd=work_directory)


if __name__ == "__main__":
    main()
