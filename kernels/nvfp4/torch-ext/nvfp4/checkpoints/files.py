"""Safetensors files and folders of them. A Hub kernel may not import the library, and needs little of it.

A file is the length of its header in 8 bytes, that header in JSON, and the tensors' bytes.
"""

import functools
import json
import math
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .stored import Found, Stored

_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_FOREIGN = {
    b"PK\x03\x04": "a file of torch.save; pass what torch.load returns",
    b"GGUF": "a GGUF file",
    b"version ": "a Git LFS pointer; fetch the file itself",
}


class _Header(NamedTuple):
    file: Path
    start: int
    entries: dict[str, Any]
    metadata: dict[str, str]


def keys_in_files(path: Path, prefix: str) -> list[str]:
    """Without opening any shard that an index lists."""
    path = _existing(path)
    if (listed := _listed_shards(path, prefix)) is not None:
        return [key for key, _ in listed]
    return [key for file in _unlisted_files(path) for key in _read_header(file).entries if key.startswith(prefix)]


def find_in_files(path: Path, prefix: str, wanted: Container[str] | None = None) -> Found:
    """`path` is a file, an index of shards, or a folder. Only headers are read, of shards that hold `wanted` keys."""
    path = _existing(path)
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    files: dict[str, Path] = {}
    listed = _listed_shards(path, prefix)
    if listed and wanted is not None:
        listed = [(key, file) for key, file in listed if key.removeprefix(prefix) in wanted]
    for file in _unlisted_files(path) if listed is None else sorted({file for _, file in listed}):
        header = _read_header(file)
        for key in (key for key in header.entries if key.startswith(prefix)):
            if files.setdefault(key, file) != file:
                raise ValueError(f"{key} is in both {files[key]} and {file}; pass one file, or one index")
            tensors[key.removeprefix(prefix)] = _stored(header, key)
            metadata.update(header.metadata)
    for key, file in listed or ():
        if key not in files:
            raise ValueError(f"the index puts {key} in {file}, which does not hold it")
    return Found(tensors, metadata, _read_config(path if path.is_dir() else path.parent))


def parse_object(text: str | bytes, origin: object) -> dict[str, Any]:
    try:
        parsed = _parse(text)
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{origin} must be a JSON object, got {type(parsed).__name__}")
    return parsed


@functools.lru_cache(maxsize=16)
def _parse(text: str | bytes) -> Any:
    """Every layer of a model needs the same index and headers. Given bytes, `json` skips a byte-order mark."""
    return json.loads(text)


def _existing(path: Path) -> Path:
    path = path.expanduser()
    if not path.exists():
        raise FileNotFoundError(f"tensors must be a local file or folder, but {path} does not exist")
    return path


def _visible(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a `._` twin beside each file that it copies."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _read_index(index: Path) -> dict[str, str]:
    shards = parse_object(index.read_bytes(), index).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{index} is no index of shards: it has no weight_map")
    return shards


def _listed_shards(path: Path, prefix: str) -> list[tuple[str, Path]] | None:
    """Each of the layer's keys with its shard, or None if no index applies."""
    folder = path if path.is_dir() else path.parent
    if path.is_file() and path.suffix == ".json":
        indexes = [_read_index(path)]
    else:
        indexes = [_read_index(index) for index in _visible(folder, "*.safetensors.index*.json")]
        if path.is_file():
            # The next shard may hold the layer's bias.
            indexes = [shards for shards in indexes if path.name in shards.values()]
    listed = [(key, folder / str(file)) for shards in indexes for key, file in shards.items() if key.startswith(prefix)]
    return listed if indexes else None


def _unlisted_files(path: Path) -> list[Path]:
    files = _visible(path, "*.safetensors") if path.is_dir() else [path]
    if not files:
        folders = sorted({file.parent.name for file in _visible(path, "*/*.safetensors")})
        raise FileNotFoundError(f"{path} holds no .safetensors file" + (f"; pass one of {folders}" if folders else ""))
    return files


def _read_config(folder: Path) -> dict[str, Any]:
    """The settings of quantisation, from ModelOpt's own file and then the model's."""
    settings: dict[str, Any] = {}
    for file in (folder / "hf_quant_config.json", folder / "config.json"):
        if file.is_file():
            config = parse_object(file.read_bytes(), file)
            for scope in (config.get("text_config"), config):
                for name in ("quantization", "compression_config", "quantization_config"):
                    if isinstance(scope, dict) and isinstance(scope.get(name), dict):
                        settings.update(scope[name])
    return settings


def _read_header(file: Path) -> _Header:
    size = file.stat().st_size
    with file.open("rb") as stream:
        opening = stream.read(9)
        length = int.from_bytes(opening[:8], "little")
        if len(opening) < 9:
            raise ValueError(f"{file} is truncated: it has {size} bytes")
        if opening[8:] != b"{" or length > _LONGEST_HEADER:
            kind = next((f": it is {kind}" for magic, kind in _FOREIGN.items() if opening.startswith(magic)), "")
            raise ValueError(f"{file} is not a safetensors file{kind}")
        if size < 8 + length:
            raise ValueError(f"{file} is truncated: it has {size} bytes, and its header alone takes {8 + length}")
        stream.seek(8)
        entries = dict(parse_object(stream.read(length), f"the header of {file}"))
    try:
        metadata = dict(entries.pop("__metadata__", None) or {})
        end = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{file} is not a safetensors file: its header does not describe tensors") from None
    if size < end:
        raise ValueError(f"{file} is truncated: it has {size} of {end} bytes")
    return _Header(file, 8 + length, entries, metadata)


def _stored(header: _Header, key: str) -> Stored:
    entry = header.entries[key]
    try:
        dtype, shape, (first, last) = _DTYPES[entry["dtype"]], list(entry["shape"]), entry["data_offsets"]
        if dtype == torch.float4_e2m1fn_x2:
            shape[-1] //= 2  # the file counts elements, and torch pairs
        is_sound = all(isinstance(number, int) and number >= 0 for number in (*shape, first, last))
        is_sound = is_sound and last - first == math.prod(shape) * dtype.itemsize
    except (LookupError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise ValueError(f"{key} in {header.file} has an unknown dtype, or a size that its shape belies: {entry}")

    def read(start: int, stop: int) -> Tensor:
        # Not mapped: the pages would count as memory in use, and the layer would change with the file.
        buffer = bytearray(stop - start)
        with header.file.open("rb") as stream:
            stream.seek(header.start + first + start)
            if stream.readinto(buffer) < len(buffer):
                raise ValueError(f"{header.file} was truncated while {key} was being read")
        return (
            torch.frombuffer(buffer, dtype=torch.uint8) if buffer else torch.empty(0, dtype=torch.uint8, device="cpu")
        )

    return Stored(key, dtype, tuple(shape), torch.device("cpu"), read, in_memory=False)
