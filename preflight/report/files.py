"""report.json: writing it whole or not at all, and reading it back with every field checked."""

import dataclasses
import functools
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import Any, Literal

from preflight.errors import UsageError
from preflight.report.model import SCHEMA_VERSION, Report


def to_json(report: Report) -> dict[str, Any]:
    return {"schema": SCHEMA_VERSION, **plain(report), "failure": plain(report.failure)}


def plain(value: Any) -> Any:
    """Dataclasses as dictionaries, and NaN and infinity, which JSON lacks, as text."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return plain(vars(value)) if hasattr(value, "__dataclass_fields__") else value


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(report: Report, path: Path) -> None:
    write_atomically(path, json.dumps(to_json(report), indent=1) + "\n")


def load(path: Path) -> Report:
    """Reads a report, or the one in a run's folder."""
    try:
        if path.is_dir():
            path = path / "report.json"
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged or is not a preflight report: not JSON ({error})") from None
    try:
        return from_json(data)
    except ValueError as error:
        raise UsageError(f"{path} {error}") from None


def from_json(data: Any) -> Report:
    version = data.get("schema") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError('is not a preflight report: it has no "schema" number')
    if version > SCHEMA_VERSION:
        raise ValueError(f"has schema {version}, and this preflight reads up to {SCHEMA_VERSION}: upgrade preflight")
    if data.get("failure") and not data.get("findings"):
        data = {**data, "findings": [data["failure"]]}
    return typing.cast(Report, _build(Report, data, "report"))


_hints = functools.cache(typing.get_type_hints)


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type. Unknown keys are passed over, since a release may add some."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _build(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_build(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, dict) and hasattr(kind, "__dataclass_fields__"):
        return _build_record(kind, value, where)
    if origin is Literal and value in arguments:
        return value
    if type(value) in (int, float) if kind is float else type(value) is kind:
        return value
    raise ValueError(f"is damaged: {where} cannot be {json.dumps(value)[:40]}")


def _build_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    hints, members = _hints(kind), {}
    for field in dataclasses.fields(kind):
        if field.name in value or type(None) in typing.get_args(hints[field.name]):
            members[field.name] = _build(hints[field.name], value.get(field.name), f"{where}.{field.name}")
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f'is damaged: {where} has no "{field.name}"')
    return kind(**members)
