"""Putting one kernel's files on a branch of the Hub. Every step may be repeated, since its answer can be lost."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import sleep
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils import httpx, parse_ratelimit_headers
from tqdm import tqdm

from .files import Files

CARD = "README.md"
_REPO_TYPE = "kernel"
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PAUSES = (1, 2, 4, 8, 16)
# The Hub counts requests over five minutes.
_LONGEST_PAUSE = 300

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Release:
    repo_id: str
    branch: str
    files: Files

    @property
    def name(self) -> str:
        return f"{self.repo_id}@{self.branch}"


def upload(release: Release, private: bool) -> None:
    api, repo_id, branch = HfApi(), release.repo_id, release.branch
    _retrying(lambda: _create_repo(api, repo_id, private))
    branches = [ref.name for ref in _retrying(lambda: api.list_repo_refs(repo_id, repo_type=_REPO_TYPE)).branches]
    draft = f"preparing-{branch}"
    if branch in branches:
        _retrying(lambda: _commit(api, release, branch))
    else:
        # A new version's branch must not appear before its files do, or users would be told to upgrade to nothing.
        _retrying(lambda: api.create_branch(repo_id, branch=draft, repo_type=_REPO_TYPE, exist_ok=True))
        _retrying(lambda: _commit(api, release, draft))
        _retrying(
            lambda: api.create_branch(repo_id, branch=branch, revision=draft, repo_type=_REPO_TYPE, exist_ok=True)
        )
    if branch not in branches or draft in branches:
        with suppress(RevisionNotFoundError):
            _retrying(lambda: api.delete_branch(repo_id, branch=draft, repo_type=_REPO_TYPE))
    # The Hub's page shows the card of the main branch.
    if branch != "main":
        _retrying(lambda: _commit(api, Release(repo_id, branch, {CARD: release.files[CARD]}), "main"))


def _create_repo(api: HfApi, repo_id: str, private: bool) -> None:
    try:
        api.create_repo(repo_id, repo_type=_REPO_TYPE, private=private or None, exist_ok=True)
    except HfHubHTTPError as refusal:
        if refusal.response.status_code != 403:
            raise
        raise PermissionError(
            "the Hub refused to create this repository (403). Kernel repositories need the Hub's approval: ask Hugging "
            f"Face for it for {repo_id.partition('/')[0]}, and check that the token may write there. "
            f"The Hub said: {refusal.server_message}"
        ) from refusal
    if private and not api.kernel_info(repo_id).private:
        raise ValueError("--private was given, but this repository exists and is public")


def _commit(api: HfApi, release: Release, revision: str) -> None:
    """One commit, so that a branch is never half updated. `upload_folder` may make several."""
    # Anything outside these folders may be someone else's work, such as a compiled variant.
    variants = tuple({f"build/{path.split('/')[1]}/" for path in release.files if path.startswith("build/")})
    present = api.list_repo_files(release.repo_id, revision=revision, repo_type=_REPO_TYPE)
    stale = [CommitOperationDelete(path) for path in present if path.startswith(variants) and path not in release.files]
    added = [CommitOperationAdd(path, content) for path, content in release.files.items()]
    message = f"Publish {release.branch}"
    api.create_commit(
        release.repo_id, [*stale, *added], commit_message=message, repo_type=_REPO_TYPE, revision=revision
    )


def _retrying(step: Callable[[], _Result]) -> _Result:
    """The client itself repeats only some of its requests, and none that creates or commits."""
    for pause in _PAUSES:
        try:
            return step()
        except httpx.TransportError as failure:
            cause = f"The Hub did not answer ({failure})"
        except HfHubHTTPError as failure:
            pause = max(pause, _requested_pause(failure.response))
            if failure.response.status_code not in _PASSING_STATUSES or pause > _LONGEST_PAUSE:
                raise
            cause = f"The Hub answered {failure.response.status_code}"
        tqdm.write(f"{cause}; trying again in {pause} s", file=sys.stderr)
        sleep(pause)
    return step()


def _requested_pause(response: httpx.Response) -> int:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
