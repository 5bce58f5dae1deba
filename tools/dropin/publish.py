"""`dropin publish`: upload each kernel, then the umbrella, to the version branches of a Hub namespace."""

import shutil
import sys
import tempfile
from pathlib import Path

import jinja2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import validate_repo_id
from tqdm import tqdm

from .build import variants_of
from .project import NAMESPACE, Kernel, source_folders

_REPO_TYPE = "kernel"
_CARD = "README.md"
_OWNED_FOLDERS = ("build/", "benchmarks/")
_AFTER_A_FAILURE = "No version is half updated. Once that is fixed (for a 401, by `hf auth login`), publish again."


def publish(namespace: str, dry_run: bool, private: bool) -> None:
    try:
        validate_repo_id(f"{namespace}/kernel")
    except ValueError:
        sys.exit(f"--namespace must be the name of a Hub user or organisation, got {namespace!r}")
    # All are built first, so that a refused source tree stops the release before it starts.
    releases = [_prepare(folder, namespace) for folder in source_folders()]
    for repo_id, branch, files in tqdm(releases, unit="kernel", disable=dry_run or None):
        tqdm.write(f"{repo_id}@{branch}: {len(files)} files, {tqdm.format_sizeof(sum(map(len, files.values())))}B")
        if dry_run:
            print("".join(f"  {path}\n" for path in files), end="")
        else:
            try:
                _upload(repo_id, branch, files, private)
            except Exception as failure:  # the client's own errors, or those of the HTTP library under it
                sys.exit(f"{repo_id}@{branch}: {failure}\n{_AFTER_A_FAILURE}")


def _prepare(folder: Path, namespace: str) -> tuple[str, str, dict[str, bytes]]:
    """A repository's name, its branch and that branch's files."""
    with tempfile.TemporaryDirectory(prefix="dropin-publish-") as temporary:
        source = Path(temporary)
        shutil.copytree(folder / "torch-ext", source / "torch-ext", symlinks=True)
        shutil.copy(folder / "build.toml", source)
        # The manifest names this kernel and its dependencies, and the umbrella's `__init__.py` those again.
        for path in source / "build.toml", Kernel.open(source).package / "__init__.py":
            path.write_bytes(path.read_bytes().replace(f'"{NAMESPACE}/'.encode(), f'"{namespace}/'.encode()))
        kernel = Kernel.open(source)
        variants = variants_of(kernel)
    files = {f"build/{name}/{path}": content for name in variants for path, content in variants[name].items()}
    files |= {f"benchmarks/{path.name}": path.read_bytes() for path in sorted(folder.glob("benchmarks/*.py"))}
    version, card = kernel.general["version"], (folder / "CARD.md").read_text(encoding="utf-8")
    template = jinja2.Template(card, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    files[_CARD] = template.render(repo_id=kernel.repo_id, version=version).encode()
    return kernel.repo_id, f"v{version}", files


def _upload(repo_id: str, branch: str, files: dict[str, bytes], private: bool) -> None:
    api = HfApi()
    api.create_repo(repo_id, repo_type=_REPO_TYPE, private=private or None, exist_ok=True)
    if private and not api.kernel_info(repo_id).private:
        raise ValueError("--private was given, but this repository exists and is public")
    # A new version's branch must not appear before its files do, or users would be told to upgrade to nothing.
    is_new = branch not in [ref.name for ref in api.list_repo_refs(repo_id, repo_type=_REPO_TYPE).branches]
    target = f"preparing-{branch}" if is_new else branch
    api.create_branch(repo_id, branch=target, repo_type=_REPO_TYPE, exist_ok=True)
    present = api.list_repo_files(repo_id, revision=target, repo_type=_REPO_TYPE)
    stale = [CommitOperationDelete(path) for path in present if path.startswith(_OWNED_FOLDERS) and path not in files]
    added = [CommitOperationAdd(path, content) for path, content in files.items()]
    # One commit, so that a branch is never half updated. `upload_folder` may make several.
    message = f"Publish {branch}"
    api.create_commit(repo_id, [*stale, *added], commit_message=message, repo_type=_REPO_TYPE, revision=target)
    if is_new:
        api.create_branch(repo_id, branch=branch, revision=target, repo_type=_REPO_TYPE)
        api.delete_branch(repo_id, branch=target, repo_type=_REPO_TYPE)
    # The Hub's page shows the card of the main branch.
    api.create_commit(repo_id, [CommitOperationAdd(_CARD, files[_CARD])], commit_message=message, repo_type=_REPO_TYPE)
