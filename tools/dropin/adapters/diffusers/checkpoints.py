"""The checkpoints of diffusers that lie on this machine under a name, read a tensor at a time."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id
from safetensors import safe_open
from torch import Tensor

_SHARD = re.compile(r"-\d+-of-\d+")


class Checkpoint(Mapping[str, Tensor]):
    """A file of safetensors or of `torch.save`, or the index of several. Nothing is opened until it is needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unpickled: dict[Path, dict[str, Tensor]] = {}

    @cached_property
    def _files(self) -> dict[str, Path]:
        if self.path.suffix == ".json":
            shards = json.loads(self.path.read_text())["weight_map"]
            return {key: self.path.parent / shard for key, shard in shards.items()}
        if self.path.suffix == ".safetensors":
            with safe_open(self.path, "pt") as file:
                return dict.fromkeys(file.keys(), self.path)
        return dict.fromkeys(self._unpickle(self.path), self.path)

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if path not in self._unpickled:
            self._unpickled[path] = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return self._unpickled[path]

    def __getitem__(self, key: str) -> Tensor:
        path = self._files[key]
        if path.suffix != ".safetensors":
            return self._unpickle(path)[key]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def checkpoints_at(name: str | os.PathLike[str]) -> list[Checkpoint]:
    """A file; or every variant in a folder and two levels of subfolders; or in each cached revision of a repository."""
    path = Path(name).expanduser()
    if path.is_file():
        return [Checkpoint(path)]
    folders = [path] if path.is_dir() else _cached_revisions(os.fspath(name))
    files = [
        file
        for folder in folders
        for depth in range(3)
        for file in sorted(folder.glob("*/" * depth + "diffusion_pytorch_model*"))
    ]
    return [
        Checkpoint(file)
        for file in files
        if file.suffix in (".safetensors", ".bin", ".json") and not _SHARD.search(file.name)
    ]


def _cached_revisions(repo_id: str) -> list[Path]:
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        return []
    return sorted(
        Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model")).glob("snapshots/*")
    )
