"""`dropin publish` and what users then download, against a stand-in Hub."""

import json

import pytest
import torch

from dropin.project import NAMESPACE, kernel_names

from .harness.discovery import cases_of
from .harness.hub import TOKEN, stand_in_hub
from .harness.processes import output_of, run_python

pytestmark = pytest.mark.host

REPOS = [f"acme/{name}" for name in [*kernel_names(), "dropin-suite"]]
UNUSED_VARIANT = "torch-cuda" if torch.version.hip else "torch-rocm"

# `kernels` picks a variant by torch's own backend, so a CPU build of torch must say that it has CUDA.
DOWNLOAD_AND_RUN = """
from unittest import mock
import torch
from dropin.loading import choose_device
from dropin.problem import judge, make_problem
from dropin.suites.flash_mla.cases import Prefill
from kernels import get_kernel

device = choose_device()
with mock.patch.object(torch.version, "cuda", torch.version.cuda or (None if torch.version.hip else "12.8")):
    suite = get_kernel("acme/dropin-suite", version=1, trust_remote_code=True)
    mla = get_kernel("acme/flash-mla", version=1, trust_remote_code=True)
assert suite.flash_mla is mla
problem = make_problem("downloaded", Prefill(2, 16, 576, 64), mla, device)
judge(mla, problem, problem.call(mla))
print(mla.__file__)
"""


@pytest.fixture
def hub():
    with stand_in_hub() as hub:
        yield hub


@pytest.fixture
def publish(hub, tmp_path):
    def run(*options, namespace="acme", token=TOKEN):
        environment = hub.environment(tmp_path / "publisher") | {"HF_TOKEN": token}
        return run_python("-m", "dropin", "publish", "--namespace", namespace, *options, environment=environment)

    return run


def test_dry_run_lists_exactly_what_is_then_published(hub, publish):
    listing = publish("--dry-run").stdout.splitlines()
    assert hub.requests == []

    assert publish("--private").returncode == 0

    assert [line.partition("@v1")[0] for line in listing if not line.startswith(" ")] == REPOS
    published = [path for repo in REPOS for path in hub.files(repo, "v1") if path != ".gitattributes"]
    assert [line.strip() for line in listing if line.startswith(" ")] == published
    commits = [path for _, path in hub.requests if path.endswith("/branch/v1")]
    assert commits == [f"/api/kernels/{repo}/branch/v1" for repo in REPOS]
    assert all(set(branches) == {"main", "v1"} for branches in hub.branches.values())
    assert hub.private == set(REPOS)
    for repo in REPOS:
        files = hub.files(repo, "v1")
        assert f'get_kernel("{repo}", version=1'.encode() in files["README.md"] == hub.files(repo, "main")["README.md"]
        assert ("benchmarks/benchmark.py" in files) == (repo != REPOS[-1])
        assert [path for path, content in files.items() if f"{NAMESPACE}/".encode() in content] == []
    metadata = json.loads(hub.files(REPOS[-1], "v1")["build/torch-rocm/metadata.json"])
    assert [dependency["repo-id"] for dependency in metadata["kernel-depends"]] == REPOS[:-1]


def test_published_kernels_download_pass_parity_and_load_offline(hub, publish, tmp_path):
    assert publish().returncode == 0
    environment = hub.environment(tmp_path / "user")
    hub.requests.clear()

    downloaded = output_of("-c", DOWNLOAD_AND_RUN, environment=environment)
    assert downloaded.startswith(str(tmp_path / "user"))
    assert any(path.endswith("/reference.py") for _, path in hub.requests)
    assert not any(UNUSED_VARIANT in path for _, path in hub.requests)

    cases = [f"{name}/{next(iter(cases_of(name).PARITY))}" for name in kernel_names()]
    tests = [f"tests/test_parity.py::test_matches_reference[portable-{case}]" for case in cases]
    assert f"{len(cases)} passed" in output_of("-m", "pytest", "--namespace", "acme", *tests, environment=environment)

    hub.requests.clear()
    assert output_of("-c", DOWNLOAD_AND_RUN, environment=environment | {"HF_HUB_OFFLINE": "1"}) == downloaded
    assert hub.requests == []


def test_an_interrupted_upload_leaves_the_previous_version_and_a_second_try_finishes(hub, publish, tmp_path):
    assert publish().returncode == 0
    current = {repo: hub.files(repo, "v1") for repo in REPOS}
    # Each branch now stands for an older release, with a module that has since gone and a file that its owner added.
    for repo, files in current.items():
        hub.commit(repo, "v1", files | {f"build/{UNUSED_VARIANT}/gone.py": b"old", "NOTICE": b"theirs"})
    previous = {repo: hub.files(repo, "v1") for repo in REPOS}
    hub.interrupted = {f"/api/kernels/{REPOS[2]}/commit/v1"}

    process = publish()

    assert process.returncode != 0 and "Traceback" not in process.stderr
    assert f"{REPOS[2]}@v1" in process.stderr and "again" in process.stderr
    assert [hub.files(repo, "v1") == previous[repo] for repo in REPOS] == [False] * 2 + [True] * (len(REPOS) - 2)
    output_of("-c", DOWNLOAD_AND_RUN, environment=hub.environment(tmp_path / "user"))

    hub.interrupted = set()
    assert publish().returncode == 0
    assert all(hub.files(repo, "v1") == current[repo] | {"NOTICE": b"theirs"} for repo in REPOS)


def test_an_interrupted_first_upload_leaves_no_empty_version_and_private_is_not_ignored(hub, publish):
    hub.interrupted = {f"/api/kernels/{REPOS[0]}/commit/preparing-v1"}
    assert publish().returncode != 0
    hub.interrupted = set()
    assert "exists and is public" in publish("--private").stderr
    assert list(hub.branches) == REPOS[:1] and "v1" not in hub.branches[REPOS[0]]
    assert publish().returncode == 0 and set(hub.branches[REPOS[0]]) == {"main", "v1"}


@pytest.mark.parametrize(("arguments", "message"), [({"namespace": "a--b"}, "got 'a--b'"), ({"token": "hf_no"}, "401")])
def test_refusals_are_explained(hub, publish, arguments, message):
    process = publish(**arguments)
    assert process.returncode != 0 and message in process.stderr and "Traceback" not in process.stderr
    assert hub.branches == {}
