"""It runs from a wheel, from a git URL, and from a bare clone."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.runs import ROOT, read_report, run, statuses

SITE = Path(sysconfig.get_path("purelib"))
NO_CHECKOUT = {"PYTHONPATH": None}


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    for name in ("preflight", "probes", "slurm"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def bare_python(folder, without):
    """An interpreter that has this one's packages, less preflight itself and those that start with `without`."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for package in SITE.iterdir():
        if "preflight" not in package.name and not package.name.startswith(without):
            (site / package.name).symlink_to(package)
    return folder / "bin/python"


def test_a_git_url_installs_a_command_that_runs_elsewhere(clone, tmp_path, out):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        subprocess.run(["git", *step], cwd=clone, check=True)
    python = bare_python(tmp_path / "venv", without=())
    install = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", f"git+file://{clone}"]
    assert run(install, NO_CHECKOUT, cwd=tmp_path).code == 0
    shutil.rmtree(clone)

    result = run([python.with_name("preflight"), "--out", out], NO_CHECKOUT, cwd=tmp_path)

    assert result.code == 0, result.output
    assert set(statuses(read_report(out)).values()) == {"pass"}
    assert ".sbatch" in run([python.with_name("preflight"), "template"], NO_CHECKOUT, cwd=tmp_path).stdout
    (probe,) = (tmp_path / "venv").glob("lib/*/site-packages/preflight/probes/01_rendezvous.py")
    assert run([python, probe, "--out", out], NO_CHECKOUT, cwd=tmp_path).code == 0


def test_the_wheel_has_one_package_and_never_moves_torch(clone, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, clone], check=True, capture_output=True
    )

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"preflight"}
    sources = {path.relative_to(clone).as_posix() for path in clone.glob("*/**/*") if path.is_file()}
    assert {name if name.startswith("preflight/") else f"preflight/{name}" for name in sources} <= names
    assert "Requires-Dist: torch\n" in metadata


def test_a_bare_clone_needs_only_torch_and_psutil(clone, tmp_path, out):
    python = bare_python(tmp_path / "venv", without=("pynvml", "nvidia_ml", "numpy", "tomli"))

    result = run([python, "-m", "preflight", "--out", out], NO_CHECKOUT, cwd=clone)

    assert result.code == 0, result.output
    assert set(statuses(read_report(out)).values()) == {"pass"}
    assert run([python, clone / "probes/06_broadcast.py", "--out", out], NO_CHECKOUT, cwd=tmp_path).code == 0
