"""Reads a job file into dataclasses. ws-host has checked the values' ranges, and this checks the keys and types."""

import dataclasses
import json
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from .events import Refusal

VERSION = 1

Job = TypeVar("Job")


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Where a job runs."""

    # `auto`, `cpu`, `cuda` or `cuda:N`. Each further process of a node takes the next GPU.
    device: str
    # None is BF16 on a GPU, and F32 on the CPU. Trained tensors are kept in F32 either way.
    precision: Literal["f32", "bf16"] | None
    # What one process may use. None is a GPU's free memory, or 12 GiB on the CPU.
    memory_mib: int | None


def read(path: Path, kind: type[Job]) -> Job:
    """A job of this kind. Its paths are relative to the file's folder."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as cause:
        raise Refusal(f"cannot read the job {path}: {cause}") from cause
    version = fields.pop("version", None) if isinstance(fields, dict) else None
    if version != VERSION:
        raise Refusal(f"{path}: expected a job of version {VERSION}, found {version}")
    return cast(Job, _convert(fields, kind, "job", path.parent))


def _convert(value: Any, kind: Any, where: str, folder: Path) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else _convert(value, inner[0], where, folder)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints = get_type_hints(kind)
        for keys, fault in [(hints.keys() - value.keys(), "is missing"), (value.keys() - hints.keys(), "is unknown")]:
            if keys:
                raise Refusal(f"{where}.{min(keys)} {fault}")
        return kind(**{key: _convert(value[key], hint, f"{where}.{key}", folder) for key, hint in hints.items()})
    if origin is list and isinstance(value, list):
        return [_convert(item, inner[0], where, folder) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(item, inner[1], f"{where}.{key}", folder) for key, item in value.items()}
    if kind is Path and isinstance(value, str):
        return folder / value
    if type(value) is kind or (kind is float and type(value) is int) or (origin is Literal and value in inner):
        return value
    expected = " or ".join(inner) if origin is Literal else kind.__name__
    raise Refusal(f"{where}: expected {expected}, found {json.dumps(value):.60}")
