"""The servers' entry points, and `dropin doctor`. tests/frameworks has them in the real servers."""

import importlib
import os
import re

import pytest
import tomlkit

from dropin import aliases, doctor, plugins
from dropin.aliases import flash_mla as flash_mla_table
from dropin.project import ROOT, Kernel
from dropin.requirements import RequirementError

from ..harness.processes import output_of

DECODE = "sglang.kernels.ops.attention.decode_attention"


@pytest.fixture
def switch(monkeypatch):
    return lambda value: monkeypatch.setenv("DROPIN_KERNELS", value)


def test_every_entry_point_names_a_function():
    groups = tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert set(groups) == {"vllm.general_plugins", "sglang.srt.plugins", "sglang.multimodal_gen.plugins"}
    for group in groups.values():
        module, _, name = group["dropin"].partition(":")
        assert callable(getattr(importlib.import_module(module), name))


@pytest.mark.host
def test_a_plugin_that_is_off_imports_nothing_heavy_and_changes_nothing():
    script = """
import sys
before = list(sys.meta_path)
from dropin.plugins import for_sglang, for_vllm
for_sglang(), for_vllm()
print(sys.meta_path == before, {"torch", "triton", "kernels", "huggingface_hub", "numpy"} & sys.modules.keys())
"""
    environment = {name: value for name, value in os.environ.items() if name != "DROPIN_KERNELS"}
    assert output_of("-c", script, environment=environment) == "True set()\n"


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_off(site, switch, value):
    switch(value)
    plugins.for_sglang()
    assert not aliases._FINDER.aliases


@pytest.mark.parametrize(("plugin", "made_up"), [(plugins.for_sglang, {"flash_mla", "vsa"}), (plugins.for_vllm, set())])
def test_a_server_is_not_misled_about_what_is_installed(site, switch, plugin, made_up):
    site("sglang/__init__.py")
    switch("1")
    plugin()
    assert {path.partition(".")[0] for path in aliases._FINDER.aliases} == {"sglang", *made_up}


def test_only_those_listed(site, switch):
    site("sglang/__init__.py")
    switch("lean-attention, flashinfer")
    plugins.for_sglang()
    assert list(aliases._FINDER.aliases) == [DECODE]


def test_a_misspelt_value_is_named(site, switch):
    switch("lean")
    with pytest.raises(ValueError, match=r"DROPIN_KERNELS must be .*got 'lean'"):
        plugins.for_vllm()


@pytest.fixture
def report(site, load_kernel, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "load", load_kernel)
    monkeypatch.setattr(doctor, "packages_distributions", dict)

    def run():
        doctor.doctor()
        return capsys.readouterr().out

    return run


def test_the_doctor_says_what_is_replaced_missed_and_handed_back(site, report, monkeypatch):
    monkeypatch.setattr(flash_mla_table, "cuda_major", lambda: 10)
    site("sglang/__init__.py")
    site(
        f"{DECODE.replace('.', '/')}.py",
        "def decode_attention_fwd(q, novelty=None): ...\ndef decode_attention_fwd_normal(q): ...",
    )
    site("flash_mla/__init__.py", "def flash_mla_sparse_fwd(): ...\ndef flash_mla_with_kvcache(q, indices): ...")
    site("flashinfer/__init__.py", "import its_absent_dependency")
    text = report()
    for expected in (
        r"torch \d.*kernels \d.*\nGPU: ",
        r"sconv: portable, its only path",
        r"decode_attention_fwd: replaced, but HANDED BACK with novelty\n",
        r"decode_attention_fwd_normal: replaced\n",
        r"decode_attention_fwd_grouped: MISSED",
        r"inkling_sconv_triton: MISSED",
        r"flash_mla_sparse_fwd: left, as FlashMLA has kernels",
        r"flash_mla_with_kvcache: left with indices, .*; otherwise replaced",
        r"flashinfer: CANNOT BE IMPORTED: .*its_absent_dependency",
        r"Not installed: .*vsa",
    ):
        assert re.search(expected, text), text


def test_the_doctor_reports_only_what_the_switch_chooses(site, report, monkeypatch):
    monkeypatch.setenv("DROPIN_KERNELS", "sconv,")
    site("flash_mla/__init__.py", "def flash_mla_sparse_fwd(): ...")
    text = report()
    assert "flash_mla: not in DROPIN_KERNELS" in text and "replaced" not in text


def test_the_doctor_misses_no_path_that_an_older_one_stands_for(site, report):
    site("sglang/__init__.py")
    site("sglang/srt/models/inkling_common/kernels/sconv.py", "def causal_conv1d(x): ...")
    text = report()
    assert "causal_conv1d: replaced" in text and "inkling_sconv_triton" not in text


def test_only_a_release_needs_a_new_kernels(monkeypatch):
    monkeypatch.setattr("dropin.requirements.version", lambda name: "0.14.1")
    assert Kernel.read(ROOT / "kernels/sconv").name == "sconv"
    with pytest.raises(RequirementError, match=r"publishing need kernels>=0\.19\.3.* 0\.14\.1 is installed"):
        Kernel.open(ROOT / "kernels/sconv")
