"""Where probes/ and slurm/ are: inside the package in a wheel, beside it in a clone."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_ROOT = PACKAGE if (PACKAGE / "probes").is_dir() else PACKAGE.parent

PROBES = _ROOT / "probes"
SLURM = _ROOT / "slurm"
