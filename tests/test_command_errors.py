"""What goes wrong around the `dropin` command takes one line to say."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib import import_module

import pytest

from dropin import loading
from dropin.__main__ import main
from dropin.project import ROOT
from dropin.requirements import RequirementError, require_torch_and_triton

from .harness.processes import for_any_folder, run_python

RECORD = {"us": 1.0, "peers": {"Peer": {"us": 2.0}}, "speedup": 2.0}
REPORT = json.dumps({"device": "Some card", "versions": {}, "cases": {"kernel/case": RECORD}})


@pytest.fixture
def dropin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "good.json").write_text(REPORT)
    (tmp_path / "folder.svg").mkdir()

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["dropin", *arguments.split()])
        main()

    return run


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ("build --out good.json", "good.json/.*: Not a directory"),
        ("build --out good.json/below", "good.json/below.*: Not a directory"),
        ("build missing", "missing/build.toml: .*"),
        ("bench --saved missing.json --chart a.svg", "missing.json: No such file or directory"),
        ("bench --saved folder.svg --chart a.svg", "folder.svg: Is a directory"),
        ("bench --saved good.json --chart missing/a.svg", "--chart missing/a.svg: there is no folder missing"),
        ("bench --saved good.json --chart folder.svg", "--chart must name a file, but folder.svg is a folder"),
        ("bench --saved good.json --chart a.txt", "--chart must end in one of .*, got a.txt"),
        ("bench --saved good.json --chart a.svg --sweep", "--saved needs --chart, and takes no --json or --sweep"),
        ("bench --sweep --json missing/a.json", "--json missing/a.json: there is no folder missing"),
        ("bench --chart missing/a.svg", "--chart missing/a.svg: there is no folder missing"),
        ("bench --json missing/a.json", "--json missing/a.json: there is no folder missing"),
    ],
)
def test_a_bad_path_is_named(dropin, arguments, line):
    pytest.importorskip("matplotlib")
    with pytest.raises(SystemExit, match=f"^{line}$"):
        dropin(arguments)
    assert sorted(os.listdir()) == ["folder.svg", "good.json"]


@pytest.mark.parametrize(
    "text",
    [
        *("", REPORT[:-9], "[]", "{}", "\xff\xd8"),
        *(REPORT.replace(*edit) for edit in (("1.0", "0"), ("peers", "other"), ('"Peer": {"us": 2.0}', ""))),
    ],
)
def test_a_damaged_report_is_named(dropin, tmp_path, text):
    pytest.importorskip("matplotlib")
    (tmp_path / "bad.json").write_text(text, encoding="latin-1")
    with pytest.raises(SystemExit, match=r"^bad\.json is not a whole report.*$"):
        dropin("bench --saved good.json bad.json --chart a.svg")


@pytest.mark.parametrize(
    ("encoding", "chart", "start"), [("utf-8-sig", "a.PNG", b"\x89PNG"), ("utf-16", "a.pdf", b"%PDF")]
)
def test_a_report_saved_by_an_editor_is_charted(dropin, tmp_path, encoding, chart, start):
    pytest.importorskip("matplotlib")
    (tmp_path / "good.json").write_text(REPORT, encoding=encoding)
    dropin(f"bench --saved good.json --chart {chart}")
    assert (tmp_path / chart).read_bytes().startswith(start)


def test_a_chart_asks_for_matplotlib(dropin, monkeypatch):
    monkeypatch.delitem(sys.modules, "dropin.chart", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="pip install matplotlib"):
        dropin("bench --saved good.json --chart a.svg")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_takes_one_line(tmp_path, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "dropin", "build", ROOT, "--out", tmp_path]
    environment = for_any_folder(os.environ) | {"PYTHONUNBUFFERED": unbuffered}
    with open(writer) as pipe:
        process = subprocess.run(command, env=environment, stdout=pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (1, b"stopped, because the pipe for the output was closed\n")


def test_a_terminated_build_leaves_no_temporary_file(tmp_path):
    script = """
import os, pathlib
from dropin.__main__ import main
pathlib.Path.write_bytes = lambda *_: os.kill(os.getpid(), 15)
main()
"""
    process = run_python("-c", script, "build", ROOT, "--out", tmp_path)
    assert (process.returncode, process.stderr) == (128 + signal.SIGTERM, "")
    assert os.listdir(tmp_path / "dropin-suite/build") == []


def test_a_colon_in_tmpdir_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "12:30").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "12:30"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(loading, "source_folders", lambda: [ROOT])
    with loading.local_builds():
        assert (loading.local_variant("dropin-suite") / "metadata.json").is_file()


def test_a_missing_triton_takes_one_line():
    process = run_python(
        "-c", "import sys; sys.modules['triton'] = None; from dropin.__main__ import main; main()", "check"
    )
    [line] = process.stderr.splitlines()
    assert process.returncode == 1 and "pip install 'triton>=3.6,<3.10'" in line


@pytest.mark.parametrize(
    ("package", "enough", "too_old"),
    [("torch", "2.10.0a0+b558c98.nv25.11", "2.9.1+rocm6.4"), ("triton", "3.6.0", "3.5.1")],
)
def test_an_old_torch_or_triton_is_named(monkeypatch, package, enough, too_old):
    monkeypatch.setattr(import_module(package), "__version__", enough)
    require_torch_and_triton()
    monkeypatch.setattr(import_module(package), "__version__", too_old)
    with pytest.raises(RequirementError, match=f"need {package} .* but {too_old[:5]}"):
        require_torch_and_triton()
