"""Publishing a toy kernel to a stand-in Hub that is busy, refuses, or holds other people's files."""

import json

import pytest
from huggingface_hub import close_session, constants

from dropin import publish as command
from dropin.project import SourceError

from .harness.hub import TOKEN, Fault, stand_in_hub

pytestmark = pytest.mark.host(quick=True)

REPO = "acme/toy"
MANIFEST = """\
[general]
name = "toy"
version = 1
edition = 6
license = "Apache-2.0"
backends = ["cuda"]
[general.hub]
repo-id = 'someone/toy'
{}
[torch-noarch]
"""
PUBLISHED = {".gitattributes", "README.md"} | {
    f"build/torch-cuda/{name}" for name in ("__init__.py", "_ops.py", "metadata.json")
}


@pytest.fixture
def hub(monkeypatch):
    with stand_in_hub() as hub:
        for name, value in {
            "ENDPOINT": hub.endpoint,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "*")
        close_session()
        yield hub
        close_session()


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr("dropin.upload.sleep", pauses.append)
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's own retries
    return pauses


@pytest.fixture
def publish(hub, pauses, tmp_path, monkeypatch):
    (tmp_path / "torch-ext/toy").mkdir(parents=True)
    (tmp_path / "torch-ext/toy/__init__.py").touch()
    monkeypatch.setattr(command, "source_folders", lambda: [tmp_path])

    def run(hub_table="", card="# {{ repo_id }}"):
        (tmp_path / "build.toml").write_text(MANIFEST.format(hub_table))
        (tmp_path / "CARD.md").write_text(card, encoding="utf-8-sig")
        command.publish("acme", dry_run=False, private=False)

    return run


def test_only_stale_files_of_the_uploaded_variants_are_removed(hub, publish):
    publish()
    theirs = {
        "build/torch211-cxx11-cu130-x86_64-linux/x.so",
        "build/torch-cuda-extra/x.py",
        "build/torch-rocm/x.py",
        "benchmarks/data.json",
        "benchmarks/benchmark_theirs.py",
    }
    hub.commit(REPO, "v1", hub.files(REPO, "v1") | dict.fromkeys([*theirs, "build/torch-cuda/old/x.py"], b""))
    publish()
    assert set(hub.files(REPO, "v1")) == PUBLISHED | theirs
    assert hub.files(REPO, "main") == {".gitattributes": b"", "README.md": b"# acme/toy"}


@pytest.mark.parametrize("branch", ["nightly", "release/1", "main"])
def test_the_manifest_chooses_the_branch(hub, publish, branch):
    publish(f'branch = "{branch}"')
    assert set(hub.branches[REPO]) == {"main", branch} and set(hub.files(REPO, branch)) == PUBLISHED
    assert json.loads(hub.files(REPO, branch)["build/torch-cuda/metadata.json"])["kernels-minver"] == "0.14.0"


@pytest.mark.parametrize("after_acting", [False, True])
@pytest.mark.parametrize("status", [429, 503, None])
def test_every_request_may_fail_once(hub, publish, status, after_acting):
    hub.fault = lambda method, path, earlier: None if earlier else Fault(status, after_acting=after_acting)
    publish()
    hub.commit(REPO, "v1", hub.files(REPO, "v1") | {"build/torch-cuda/stale.py": b""})
    publish()
    assert set(hub.branches[REPO]) == {"main", "v1"} and set(hub.files(REPO, "v1")) == PUBLISHED
    assert hub.files(REPO, "main")["README.md"] == b"# acme/toy"


@pytest.mark.parametrize("headers", [{"Retry-After": "40"}, {"RateLimit": '"api";r=0;t=40'}])
def test_it_waits_as_long_as_the_hub_asks(hub, publish, pauses, headers):
    hub.fault = lambda method, path, earlier: Fault(429, headers) if "create" in path and not earlier else None
    publish()
    assert pauses == [40]


@pytest.mark.parametrize(
    ("fault", "expected"), [(Fault(503), [1, 2, 4, 8, 16]), (Fault(400), []), (Fault(429, {"Retry-After": "3600"}), [])]
)
def test_it_gives_up_on_a_lasting_fault(hub, publish, pauses, fault, expected):
    hub.fault = lambda *_: fault
    with pytest.raises(SystemExit, match=f"^{REPO}@v1: .*Try later.*\n.*publish again.$"):
        publish()
    assert pauses == expected


def test_a_draft_that_outlived_its_release_is_removed(hub, publish):
    hub.fault = lambda method, *_: Fault(400) if method == "DELETE" else None
    with pytest.raises(SystemExit):
        publish()
    hub.fault = lambda *_: None
    publish()
    assert set(hub.branches[REPO]) == {"main", "v1"}


def test_only_a_new_repository_needs_approval(hub, publish):
    hub.may_create = False
    with pytest.raises(SystemExit, match=r"403.*need the Hub's approval.* acme"):
        publish()
    hub.commit(REPO, "main", {".gitattributes": b""})
    publish()
    assert set(hub.files(REPO, "v1")) == PUBLISHED


@pytest.mark.parametrize("card", ["{{ unknown }}", "{% if"])
def test_a_faulty_card_is_named_before_any_request(hub, publish, card):
    with pytest.raises(SourceError, match=r"CARD\.md: "):
        publish(card=card)
    assert hub.requests == []


def test_an_old_client_is_named_before_anything_is_made(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.__version__", "1.33.0")
    with pytest.raises(SystemExit, match=r"needs huggingface_hub 2\.3 or later, found 1\.33\.0"):
        command.publish("acme", dry_run=False, private=False)
    assert not hub.requests
