"""Installing leaves a user's torch and Triton alone, and the Makefile's environment can use them."""

import subprocess
import sys
import venv

import pytest
import tomlkit
from packaging.requirements import Requirement

import make_venv
from dropin.project import ROOT

PROJECT = ("--editable", ".[test,lint]")


def test_pip_has_no_reason_to_replace_torch_or_triton():
    project = tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]
    required = {requirement.name: requirement for requirement in map(Requirement, project["dependencies"])}
    assert not required["torch"].specifier and not any("triton" in name for name in required)
    assert project["optional-dependencies"]["cpu"] == [make_venv.TRITON]


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Runs it as from a Python that holds some packages, and gives what pip is asked for."""
    create, theirs = venv.create, tmp_path / "theirs/site-packages"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(venv, "create", lambda folder, **_: create(folder, symlinks=True))
    monkeypatch.setattr(make_venv, "find_spec", lambda name: (theirs / name).exists())

    def run(packages, pins=()):
        for package in packages:
            (theirs / package).mkdir(parents=True, exist_ok=True)
            (theirs / package / "__init__.py").touch()
        installs = []
        with monkeypatch.context() as patch:
            patch.setattr(make_venv, "_install", lambda _, *arguments: installs.append(arguments))
            patch.setattr(sys, "path", [str(theirs), *(path for path in sys.path if "-packages" not in path)])
            make_venv.make_venv(tmp_path / "venv", list(pins))
        return installs

    return run


def test_a_gpu_torch_and_its_triton_are_borrowed(make, tmp_path):
    assert make(["torch", "triton"]) == [("mypy", "pytest", "ruff"), PROJECT]
    found = subprocess.check_output([tmp_path / "venv/bin/python", "-c", "import torch; print(torch.__file__)"])
    assert found.decode().startswith(str(tmp_path / "theirs"))


def test_a_cpu_torch_is_borrowed_and_gets_a_triton(make):
    assert make(["torch"])[1:] == [PROJECT, ("triton>=3.6,<3.10",)]


def test_with_no_torch_the_default_is_installed(make):
    assert make([])[0] == ("torch==2.13.0", "triton>=3.6,<3.10", *PROJECT)


def test_pins_end_the_borrowing(make):
    make(["torch", "triton"])
    assert make([], ["torch==2.11.0"]) == [("torch==2.11.0", *PROJECT), ("triton>=3.6,<3.10",)]
