"""Finds the layer, the culprit and the cause when a distributed PyTorch job cannot start.

`check` is the whole public Python surface. The submodules are private, and change between releases.
"""

from typing import Any

__all__ = ["__version__", "check"]
__version__ = "0.1.0"


def check(**options: Any) -> dict[str, Any]:
    """Checks this machine, in processes of its own, and returns the report as report.json holds it.

    The options are those of the command: `check(ranks=2, only=["ddp"], strict=True)`. A bad one raises ValueError.
    """
    from preflight.cli.call import check_in_subprocess

    return check_in_subprocess(options)
