import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

import thyroscope


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_lock_file_satisfies_every_requirement():
    root = Path(__file__).parents[1]
    project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]
    lines = [line for line in (root / "requirements.lock").read_text().splitlines() if not line.startswith("#")]
    locked = {pin.name: next(iter(pin.specifier)).version for pin in map(Requirement, lines)}
    for line in (*project["dependencies"], *project["optional-dependencies"]["test"]):
        requirement = Requirement(line)
        assert requirement.specifier.contains(locked[requirement.name], prereleases=True), line
    assert project["requires-python"] == f">={(root / '.python-version').read_text().strip()}"


def test_packaged_napari_manifest_matches_the_root_manifest():
    root_manifest = Path(__file__).parents[1] / "napari.yaml"
    assert root_manifest.read_text() == (Path(thyroscope.__file__).parent / "napari.yaml").read_text()


def test_open_slide_and_cli_import_neither_torch_nor_napari(slide):
    code = f"import sys, thyroscope, thyroscope.cli.app; thyroscope.open_slide({str(slide)!r}).levels[0].compute()"
    assert run_python(code + "; print({'torch', 'napari'} & set(sys.modules))") == "set()"


def test_plugin_imports_without_torch():
    assert run_python("import sys, thyroscope.plugin.sample; print('torch' in sys.modules)") == "False"
