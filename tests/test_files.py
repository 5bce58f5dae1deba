"""A build is replaced whole or not at all, and a cached one is repaired or done without."""

import errno
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from dropin import cached, files
from dropin.files import replace_folders, write_whole

from .harness.processes import output_of, run_python


def release(text):
    variant = {"__init__.py": text, "inner/module.py": text, f"only_in_{text.decode()}.py": b""}
    return {"torch-cuda": variant, "torch-rocm": variant}


def read(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_folders(parent):
    return {folder.name: read(folder) for folder in parent.iterdir()}


@pytest.fixture(params=["exchange", "two renames"])
def either_file_system(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(files, "_exchange", lambda *_: False)


def fill_disk(monkeypatch, writes):
    write_bytes, left = Path.write_bytes, iter(range(writes))

    def write(path, content):
        if next(left, None) is None:
            write_bytes(path, content[:1])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write)


@pytest.mark.parametrize("writes", range(6))
def test_a_full_disk_leaves_every_old_variant(tmp_path, monkeypatch, writes):
    replace_folders(tmp_path, release(b"old"))
    fill_disk(monkeypatch, writes)
    with pytest.raises(OSError, match=f"No space.*{tmp_path.name}'"):
        replace_folders(tmp_path, release(b"new"))
    assert read_folders(tmp_path) == release(b"old")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    write_whole(tmp_path / "times.json", b"old")
    fill_disk(monkeypatch, 0)
    with pytest.raises(OSError, match=r"No space.*times\.json"):
        write_whole(tmp_path / "times.json", b"new")
    assert read(tmp_path) == {"times.json": b"old"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "target").write_bytes(b"old")
    (tmp_path / "link").symlink_to("target")
    write_whole(tmp_path / "link", b"new")
    assert read(tmp_path) == {"link": b"new", "target": b"new"}


def test_a_kill_leaves_the_old_build_and_the_next_clears_up(tmp_path):
    script = f"""
import os, pathlib
from dropin.files import replace_folders
pathlib.Path.write_bytes = lambda *_: os.kill(os.getpid(), 9)
replace_folders(pathlib.Path({str(tmp_path)!r}), {release(b"new")})
"""
    replace_folders(tmp_path, release(b"old"))
    assert run_python("-c", script).returncode == -signal.SIGKILL
    assert read_folders(tmp_path).items() >= release(b"old").items()
    replace_folders(tmp_path, release(b"old"))
    assert read_folders(tmp_path) == release(b"old")


def test_builds_at_once_all_finish_and_one_wins(tmp_path, either_file_system):
    releases = [release(b"%d" % number) for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(replace_folders, [tmp_path] * 12, releases))
    assert read_folders(tmp_path) in releases


def test_an_interruption_between_two_renames_puts_the_old_build_back(tmp_path, monkeypatch):
    replace_folders(tmp_path, release(b"old"))
    rename, calls = Path.rename, iter(range(9))

    def interrupted(path, target):
        if next(calls) == 1:
            raise KeyboardInterrupt
        rename(path, target)

    monkeypatch.setattr(files, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace_folders(tmp_path, release(b"new"))
    assert read_folders(tmp_path) == release(b"old")


def test_only_a_variant_that_differs_is_replaced(tmp_path, either_file_system):
    replace_folders(tmp_path, release(b"same") | {"torch211-compiled": {"x.so": b"theirs"}})
    before, inode = read_folders(tmp_path), (tmp_path / "torch-cuda").stat().st_ino
    (tmp_path / "torch-rocm/.DS_Store").touch()
    replace_folders(tmp_path, release(b"same"))
    assert (read_folders(tmp_path), (tmp_path / "torch-cuda").stat().st_ino) == (before, inode)


BUILD = {"__init__.py": b"top", "inner/module.py": b"inner", "metadata.json": json.dumps({"id": "_toy"}).encode()}


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    return cached.stored("toy", BUILD)


@pytest.mark.parametrize(
    "stray", [".DS_Store", "inner/._module.py", "Thumbs.db", ".ipynb_checkpoints/a.py", "inner/module.py/a", "inner"]
)
def test_a_cached_build_loses_its_strays(kept, stray):
    if stray.startswith("inner"):
        (kept / "inner/module.py").unlink()
        (kept / "inner").rmdir()
    (kept / stray).parent.mkdir(parents=True, exist_ok=True)
    (kept / stray).write_bytes(b"stray")
    assert cached.stored("toy", BUILD) == kept
    assert read_folders(kept.parent) == {kept.name: BUILD}


def test_a_cached_build_keeps_its_bytecode_and_spares_what_a_stray_link_leads_to(kept, tmp_path):
    for path in kept / "__pycache__/a.pyc", tmp_path / "elsewhere/theirs":
        path.parent.mkdir()
        path.touch()
    (kept / "link").symlink_to(tmp_path / "elsewhere")
    assert read(cached.stored("toy", BUILD)) == BUILD | {"__pycache__/a.pyc": b""}
    assert not (kept / "link").exists() and (tmp_path / "elsewhere/theirs").exists()


def test_a_stray_that_cannot_be_removed_is_avoided(kept, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    (kept / ".DS_Store").touch()
    monkeypatch.setattr(Path, "unlink", refuse)
    assert read(cached.stored("toy", BUILD)) == BUILD


@pytest.mark.slow
def test_a_kernel_loads_with_no_usable_cache_and_leaves_nothing(tmp_path):
    script = """
import dropin, os, sys
kernel = dropin.load("sconv")
if not os.fork():
    sys.exit()
os.wait()
print(kernel.__file__, os.path.exists(kernel.__file__))
"""
    # Permissions would not stop root.
    (tmp_path / "file").touch()
    homes = {"HF_HOME": tmp_path / "file", "HF_ASSETS_CACHE": tmp_path / "file/assets", "TMPDIR": tmp_path}
    path, outlived_a_fork = output_of("-c", script, environment=os.environ | homes).split()
    assert Path(path).parent.parent == tmp_path and outlived_a_fork == "True"
    assert not Path(path).parent.exists()
