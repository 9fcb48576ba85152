"""Creates `.venv` and installs missing dependencies. Uses only the standard library."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")

LOCK_FILE = ROOT / "requirements.lock"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()

QT_PACKAGES = [
    "fonts-dejavu-core",
    "libdbus-1-3",
    "libegl1",
    "libfontconfig1",
    "libgl1",
    "libgl1-mesa-dri",
    "libglib2.0-0",
    "libglx-mesa0",
    "libxcb-cursor0",
    "libxcb-icccm4",
    "libxcb-image0",
    "libxcb-keysyms1",
    "libxcb-render-util0",
    "libxcb-shape0",
    "libxcb-xinerama0",
    "libxkbcommon-x11-0",
]
XVFB_PACKAGES = ["xauth", "xvfb"]
INSTALL_COMMAND_BY_PACKAGE_MANAGER = {
    "dnf": "sudo dnf install mesa-dri-drivers mesa-libEGL libxkbcommon-x11 xcb-util-cursor xcb-util-keysyms "
    "xcb-util-wm xorg-x11-server-Xvfb",
    "pacman": "sudo pacman -S mesa libxkbcommon-x11 xcb-util-cursor xcb-util-keysyms xcb-util-wm xorg-server-xvfb",
}


def prepare(extras):
    """Install the project with `extras` into `.venv`, at the locked versions. Does nothing if they are unchanged."""
    inputs = (ROOT / "pyproject.toml").read_bytes() + LOCK_FILE.read_bytes() + bytes(ROOT)
    digest = hashlib.sha256(inputs).hexdigest()
    stamps = [VENV / f"installed-{extra}" for extra in extras]
    if PYTHON.exists() and all(stamp.exists() and stamp.read_text() == digest for stamp in stamps):
        return
    if not (_has_required_version(PYTHON) and _try_command(PYTHON, "-m", "pip", "--version")):
        create_environment(VENV)
    print(f"Installing into {VENV}. The first time, this takes a few minutes.", flush=True)
    target = f".[{','.join(extras)}]"
    install_arguments = ["pip", "install", "--quiet", "--constraint", LOCK_FILE, "--editable", target]
    run(PYTHON, "-m", "pip", "install", "--quiet", "uv")
    # uv takes a quarter of the time, but only pip reads pip.conf, which may name the only reachable index.
    if not _try_command(PYTHON, "-m", "uv", "--directory", ROOT, *install_arguments, "--python", PYTHON):
        run(PYTHON, "-m", *install_arguments, "--no-compile")
    for stamp in stamps:
        stamp.write_text(digest)


def create_environment(directory):
    """Create a virtual environment with pip and the Python of `.python-version`, whichever Python runs this."""
    candidates = [[sys.executable], [f"python{PYTHON_VERSION}"], ["py", f"-{PYTHON_VERSION}"]]
    if interpreter := next((command for command in candidates if _has_required_version(*command)), None):
        if not _try_command(*interpreter, "-c", "import ensurepip"):
            install_system_packages([f"python{PYTHON_VERSION}-venv"])
        run(*interpreter, "-m", "venv", "--clear", directory)
    elif shutil.which("uv"):
        run("uv", "venv", "--seed", "--clear", "--python", PYTHON_VERSION, directory)
    else:
        sys.exit(f"Thyroscope needs Python {PYTHON_VERSION}. Install it, or run `pip install uv`, and try again.")


def _has_required_version(*interpreter):
    return _try_command(*interpreter, "-c", f"import sys; assert sys.version.startswith('{PYTHON_VERSION}.')")


def install_system_packages(packages):
    """Install the missing Debian `packages`, or print the command if it needs a password.

    Returns False if any are known to be still missing.
    """
    if sys.platform != "linux":
        return True
    if not shutil.which("apt-get"):
        for manager, install_command in INSTALL_COMMAND_BY_PACKAGE_MANAGER.items():
            if shutil.which(manager):
                print(f"If no window can be opened, run:\n  {install_command}", flush=True)
        return True
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status},${Package},${Provides}\n"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    installed = {name.split()[0] for line in lines if line.startswith("installed,") for name in line.split(",") if name}
    missing = [package for package in packages if package not in installed]
    if not missing:
        return True
    install_command = f"apt-get update -qq && apt-get install -y -qq --no-install-recommends {' '.join(missing)}"
    sudo_prefix = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if _try_command(*sudo_prefix, "true"):
        print(f"Installing {' '.join(missing)}", flush=True)
        if _try_command(*sudo_prefix, "env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", install_command):
            return True
    print(f"Some system packages are missing. Run:\n  sudo sh -c '{install_command}'", flush=True)
    return False


def run(*command, cwd=ROOT):
    """Run a command, and exit with its status if it fails."""
    try:
        exit_code = subprocess.run(command, cwd=cwd, check=False).returncode
    except KeyboardInterrupt:
        exit_code = 130
    if exit_code:
        sys.exit(exit_code)


def _try_command(*command):
    """Run `command` without output, and return whether it succeeded."""
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True, check=False).returncode
