"""Where probes/ and slurm/ are: inside the package in a wheel, beside it in a clone."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "probes").is_dir() else _PACKAGE.parent

PROBES = _ROOT / "probes"
SLURM = _ROOT / "slurm"
