"""Where the kernels' sources are, and what their manifests say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from .requirements import require_manifest_parser

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the kernels' sources inside this package, laid out as in the checkout.
ROOT = _PACKAGE / "sources" if (_PACKAGE / "sources").is_dir() else _PACKAGE.parents[1]
NAMESPACE = "dropin-kernels"


class SourceError(Exception):
    """A source tree breaks the Hub's rules. Each line of the message starts with the file at fault."""


@dataclass(frozen=True)
class Kernel:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Kernel":
        """For a release: the manifest must also pass the `kernels` library's own parser."""
        require_manifest_parser()
        # Imported late: huggingface_hub reads HF_HUB_OFFLINE when `kernels` first imports it.
        from kernels._rust import Build

        try:
            Build.open(folder)
        except (OSError, ValueError) as error:
            raise SourceError(f"{folder / 'build.toml'}: {error}") from error
        return cls.read(folder)

    @classmethod
    def read(cls, folder: Path) -> "Kernel":
        """For this package's own kernels, on any `kernels`."""
        path = folder / "build.toml"
        try:
            manifest = tomlkit.parse(path.read_text(encoding="utf-8-sig")).unwrap()
        except (OSError, ValueError) as error:
            raise SourceError(f"{path}: {error}") from error
        if "torch-noarch" not in manifest or "repo-id" not in manifest["general"].get("hub", {}):
            raise SourceError(f"{path}: needs a [torch-noarch] table, and a repo-id under [general.hub]")
        return cls(folder, manifest)

    @property
    def general(self) -> dict[str, Any]:
        return self.manifest["general"]

    @property
    def name(self) -> str:
        return self.general["name"]

    @property
    def repo_id(self) -> str:
        return self.general["hub"]["repo-id"]

    @property
    def branch(self) -> str:
        return self.general["hub"].get("branch") or f"v{self.general['version']}"

    @property
    def package(self) -> Path:
        return self.folder / "torch-ext" / python_name(self.name)

    def package_entries(self) -> list[Path]:
        """Without hidden ones, which editors and file managers leave and Python cannot import."""
        entries = sorted(self.package.rglob("*"))
        return [path for path in entries if not any(part[0] == "." for part in path.relative_to(self.package).parts)]

    def depends(self, kind: str, backend: str) -> list[Any]:
        """The "python" or "kernel" dependencies of every backend, then this one's own."""
        key = f"{kind}-depends"
        return self.general.get(key, []) + self.general.get(backend, {}).get(key, [])


def python_name(name: str) -> str:
    return name.replace("-", "_")


def kernel_names() -> list[str]:
    """The kernels proper, without the umbrella."""
    return sorted(path.parent.name for path in ROOT.glob("kernels/*/build.toml"))


def source_folders() -> list[Path]:
    """Each kernel's folder, then the umbrella's."""
    return [*(ROOT / "kernels" / name for name in kernel_names()), ROOT]
