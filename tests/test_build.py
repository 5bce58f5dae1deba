"""`dropin build` on a toy kernel, and each rule that it enforces."""

import json

import pytest
import torch
from kernels import Metadata, get_local_kernel

from dropin.build import build
from dropin.project import Kernel, SourceError

from .harness.processes import run_python

MANIFEST = """\
[general]
name = "toy-kernel"
version = 1
edition = 6
license = "Apache-2.0"
backends = ["cuda"]
[general.hub]
repo-id = "someone/toy-kernel"
[torch-noarch]
"""
SOURCE = """\
import torch
from ._ops import add_op_namespace_prefix

@torch.library.custom_op(add_op_namespace_prefix("times"), mutates_args=())
def times(x: torch.Tensor) -> torch.Tensor:
    return x * 2
"""


@pytest.fixture
def package(tmp_path):
    (tmp_path / "build.toml").write_text(MANIFEST)
    package = tmp_path / "torch-ext" / "toy_kernel"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").write_text(SOURCE)
    return package


def build_toy(folder, destination="build"):
    [variant] = build(Kernel.open(folder), folder / destination)
    return variant


def files_of(variant):
    return {str(path.relative_to(variant)): path.read_bytes() for path in variant.rglob("*") if path.is_file()}


def test_build_holds_sources_and_nothing_stale(package, tmp_path):
    (package / "old.py").write_text("")
    build_toy(tmp_path)
    (package / "old.py").rename(package / "inner" / "new.py")
    (package / "notes.txt").write_text("not a source")
    (package / "inner" / "._new.py").write_bytes(b"\0\5 macOS's attributes")
    (package / ".#__init__.py").symlink_to("an editor's lock")
    assert set(files_of(build_toy(tmp_path))) == {"__init__.py", "inner/new.py", "_ops.py", "metadata.json"}


def test_build_is_reproducible(package, tmp_path):
    assert files_of(build_toy(tmp_path, "first")) == files_of(build_toy(tmp_path, "second"))


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(package, tmp_path):
    plain = files_of(build_toy(tmp_path, "plain"))
    (tmp_path / "build.toml").write_text(MANIFEST, encoding="utf-8-sig", newline="\r\n")
    assert files_of(build_toy(tmp_path, "marked")) == plain


@pytest.mark.parametrize(
    ("lines", "minver", "dependencies"),
    [
        ("", "0.14.0", []),
        ('kernel-depends = [{ repo-id = "a/b", version = 1 }]', "0.17.0", ["a/b"]),
        ('[general.cuda]\nkernel-depends = [{ repo-id = "a/b", version = 1 }]', "0.17.0", ["a/b"]),
    ],
)
def test_metadata_names_the_oldest_loader(package, tmp_path, lines, minver, dependencies):
    (tmp_path / "build.toml").write_text(MANIFEST.replace("[general.hub]", f"{lines}\n[general.hub]"))
    path = build_toy(tmp_path) / "metadata.json"
    assert json.loads(path.read_text())["kernels-minver"] == minver
    assert [dependency.repo_id for dependency in Metadata.read_from_file(path).kernel_depends] == dependencies


def test_two_versions_share_a_process(package, tmp_path):
    first = get_local_kernel(build_toy(tmp_path, "first"))
    (package / "__init__.py").write_text(SOURCE.replace("x * 2", "x * 3"))
    second = get_local_kernel(build_toy(tmp_path, "second"))
    assert (first.times(torch.ones(1)).item(), second.times(torch.ones(1)).item()) == (2, 3)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import toy_kernel", "absolute import of toy_kernel"),
        ("from toy_kernel.inner import x", "absolute import of toy_kernel"),
        ("def late(): import toy_kernel.inner as inner", "absolute import of toy_kernel"),
        ("import flash_mla", "imports flash_mla"),
        ("from ... import sibling", "leaves the kernel"),
        ("import torch; torch.library.define('toy::op', '() -> ()')", "add_op_namespace_prefix"),
        ("from torch.library import custom_op; custom_op('toy::op', mutates_args=())", "add_op_namespace_prefix"),
        ("from torch.library import triton_op as op; op(NAME, mutates_args=())", "add_op_namespace_prefix"),
        ("import torch.library as library; library.register_fake(f'{PREFIX}::op')", "add_op_namespace_prefix"),
        ("from torch import library; library.Library('toy', 'DEF')", "fixed op namespace 'toy'"),
        ("match x:\n    case 1: pass", "Python 3.9"),
        ("def broken(:", "Python 3.9"),
    ],
)
def test_refuses_source(package, tmp_path, source, fault):
    earlier = files_of(build_toy(tmp_path))
    (package / "inner" / "bad.py").write_text(f"# line 1\n{source}\n")
    with pytest.raises(SourceError, match=rf"inner/bad\.py:[23]: .*{fault}"):
        build_toy(tmp_path)
    assert files_of(tmp_path / "build" / "torch-cuda") == earlier


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("[general]\n", "[general]\ncolour = 1\n", "colour"),
        ("[general.hub]\n", "[general.hub]\ncolour = 1\n", "colour"),
        ("[torch-noarch]\n", "[torch-noarch]\ncolour = 1\n", "colour"),
        ("[torch-noarch]\n", "[torch-noarch]\n[colour]\n", "colour"),
        ('"toy-kernel"', '"Toy_Kernel"', "Toy_Kernel"),
        ('["cuda"]', '["abacus"]', "abacus"),
        ('repo-id = "someone/toy-kernel"\n', "", "repo-id"),
        ("[general]", "[general", ""),
    ],
)
def test_refuses_manifest(package, tmp_path, old, new, fault):
    (tmp_path / "build.toml").write_text(MANIFEST.replace(old, new))
    with pytest.raises(SourceError, match=rf"(?s)build\.toml: .*{fault}"):
        build_toy(tmp_path)


def test_refuses_links_a_written_ops_module_and_a_missing_init(package, tmp_path):
    (package / "__init__.py").rename(package / "_ops.py")
    (package / "link.py").symlink_to(package / "_ops.py")
    with pytest.raises(SourceError) as refusal:
        build_toy(tmp_path)
    named = [line.partition(": ")[0] for line in str(refusal.value).splitlines()]
    assert named == [str(package / name) for name in ("__init__.py", "_ops.py", "link.py")]


@pytest.mark.host
def test_command_builds_or_explains(package, tmp_path):
    built = run_python("-m", "dropin", "build", tmp_path)
    assert (built.returncode, built.stdout) == (0, f"{tmp_path / 'build' / 'torch-cuda'}\n")
    assert json.loads((tmp_path / "build" / "torch-cuda" / "metadata.json").read_text())["name"] == "toy-kernel"

    (package / "bad.py").write_text("import toy_kernel\n")
    refused = run_python("-m", "dropin", "build", tmp_path)
    assert refused.returncode == 1
    assert refused.stderr.startswith(f"{package / 'bad.py'}:1: absolute import")
