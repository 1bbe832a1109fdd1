"""The argument parser that every command uses."""

import argparse
from typing import Any, NoReturn

from preflight.errors import UsageError


class Parser(argparse.ArgumentParser):
    """Complains in one line, since every rank of a job may print the complaint."""

    def __init__(self, prog: str, description: str, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")
