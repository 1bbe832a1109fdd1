"""`preflight template`: list or print the files of slurm/."""

import sys
from pathlib import Path

from preflight.cli.parser import Parser
from preflight.errors import UsageError
from preflight.paths import SLURM


def main(arguments: list[str]) -> int:
    parser = Parser("preflight template", "List the Slurm scripts that come with preflight, or print one to copy.")
    parser.add_argument("name", nargs="?", metavar="NAME", help="such as gate or gate.sbatch")
    name = parser.parse_args(arguments).name
    templates = sorted(path for path in SLURM.iterdir() if path.is_file() and not path.name.startswith("."))
    if name is None:
        width = max(len(path.name) for path in templates)
        for path in templates:
            print(f"{path.name:{width}}  {_purpose(path)}")
        print("\nCopy one with: preflight template gate > gate.sbatch")
        return 0
    for path in templates:
        if name in (path.name, path.stem):
            sys.stdout.write(path.read_text(encoding="utf-8"))
            return 0
    raise UsageError(f"there is no template {name!r}; choose from {', '.join(path.stem for path in templates)}")


def _purpose(path: Path) -> str:
    """The first sentence of the file's first comment."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return next((line[2:] for line in lines if line.startswith("# ")), "").split(". ")[0].rstrip(".")
