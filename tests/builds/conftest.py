"""Checks on CUDA builds of torch, with no GPU. Each build is gigabytes, so they run only when this folder is named:

BUILD_PYTHONS="/venvs/a/bin/python /venvs/b/bin/python" pytest tests/builds
"""

import os
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(config):
    named = (Path(config.invocation_params.dir, argument.partition("::")[0]).resolve() for argument in config.args)
    return None if any(path.is_relative_to(HERE) for path in named) else True


def pytest_generate_tests(metafunc):
    pythons = [Path(python).absolute() for python in os.environ.get("BUILD_PYTHONS", "").split()]
    if not pythons:
        pytest.fail("set BUILD_PYTHONS to interpreters that have a CUDA build of torch", pytrace=False)
    metafunc.parametrize("python", pythons, ids=lambda python: python.parent.parent.name)
