"""`dropin publish`: upload each kernel, then the umbrella, to the version branches of a Hub namespace."""

import json
import re
import sys
from dataclasses import replace

import huggingface_hub
import jinja2
from huggingface_hub.utils import validate_repo_id
from packaging.version import Version
from tqdm import tqdm

from .build import sources_of, variants_of
from .project import NAMESPACE, Kernel, SourceError, source_folders
from .upload import CARD, Release, upload

_OLDEST_CLIENT = "2.3"  # earlier ones cannot commit to a kernel repository
_AFTER_A_FAILURE = "No version is half updated. Once that is fixed (for a 401, by `hf auth login`), publish again."


def publish(namespace: str, dry_run: bool, private: bool) -> None:
    try:
        validate_repo_id(f"{namespace}/kernel")
    except ValueError:
        sys.exit(f"--namespace must be the name of a Hub user or organisation, got {namespace!r}")
    # Only here, since other packages in the environment may hold it lower.
    if not dry_run and Version(huggingface_hub.__version__) < Version(_OLDEST_CLIENT):
        sys.exit(f"publishing needs huggingface_hub {_OLDEST_CLIENT} or later, found {huggingface_hub.__version__}")
    kernels = [Kernel.open(folder) for folder in source_folders()]
    new_ids = {
        old: f"{namespace}/{kernel.repo_id.rpartition('/')[2]}"
        for kernel in kernels
        for old in (kernel.repo_id, f"{NAMESPACE}/{kernel.name}")
    }
    # All are built first, so that a refused source tree stops the release before it starts.
    releases = [_prepare(kernel, new_ids) for kernel in kernels]
    for release in tqdm(releases, unit="kernel", disable=dry_run or None):
        size = tqdm.format_sizeof(sum(map(len, release.files.values())))
        tqdm.write(f"{release.name}: {len(release.files)} files, {size}B")
        if dry_run:
            print("".join(f"  {path}\n" for path in release.files), end="")
        else:
            try:
                upload(release, private)
            except Exception as failure:  # the client's own errors, or those of the HTTP library under it
                sys.exit(f"{release.name}: {' '.join(str(failure).split())}\n{_AFTER_A_FAILURE}")


def _prepare(kernel: Kernel, new_ids: dict[str, str]) -> Release:
    # The manifest names this kernel and its dependencies, and the umbrella's `__init__.py` those again.
    sources = sources_of(kernel)
    sources["__init__.py"] = _renamed(sources["__init__.py"], new_ids)
    kernel = replace(kernel, manifest=json.loads(_renamed(json.dumps(kernel.manifest).encode(), new_ids)))
    variants = variants_of(kernel, sources)
    files = {f"build/{name}/{path}": content for name in variants for path, content in variants[name].items()}
    scripts = sorted(kernel.folder.glob("benchmarks/[!.]*.py"))
    files |= {f"benchmarks/{path.name}": path.read_bytes() for path in scripts}
    files[CARD] = _card(kernel)
    return Release(kernel.repo_id, kernel.branch, files)


def _renamed(text: bytes, new_ids: dict[str, str]) -> bytes:
    """With the new id in each string that is an old one."""
    old_id = "|".join(map(re.escape, new_ids))
    return re.sub(f"""(?<=["'])({old_id})(?=["'])""".encode(), lambda old: new_ids[old[0].decode()].encode(), text)


def _card(kernel: Kernel) -> bytes:
    path = kernel.folder / "CARD.md"
    try:
        text = path.read_text(encoding="utf-8-sig")
        template = jinja2.Template(text, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
        return template.render(repo_id=kernel.repo_id, version=kernel.general["version"]).encode()
    except (UnicodeDecodeError, jinja2.TemplateError) as error:
        raise SourceError(f"{path}: {error}") from error
