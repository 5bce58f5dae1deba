"""The tables against the wheels: every name exists, and ours takes every parameter and every call."""

from importlib import import_module

import pytest

import dropin
from dropin import doctor
from dropin.aliases import ALIASES, overlay
from dropin.aliases.handing_back import lacked_keywords
from dropin.aliases.replacements import replacement_of

from ..calls import calls_to, is_defined, why_unbound

CURRENT = [path for path, alias in ALIASES.items() if path.startswith(("sglang.", "flashinfer")) and not alias.moved_to]
STOOD_IN = ("flash_mla", "vsa")


@pytest.mark.parametrize("path", CURRENT)
def test_every_name_exists_and_ours_takes_its_parameters(path):
    module = import_module(path)
    assert overlay.ABSENT[path] == []
    for name in ALIASES[path].names:
        made = replacement_of(getattr(module, name))
        assert lacked_keywords(made.original, made.ours) == [], name


@pytest.mark.parametrize(
    "path", ["flash_mla", "flash_mla.flash_mla_interface", "sgl_kernel.flash_mla", "sgl_kernel.top_k"]
)
def test_the_names_of_libraries_that_need_a_gpu_to_load(path):
    dropped_by_the_fork = {"flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func"}
    for name in set(ALIASES[path].names) - dropped_by_the_fork:
        assert is_defined(f"{path}.{name}"), name


@pytest.mark.filterwarnings("ignore:dropin stands in")
def test_ours_takes_every_call_that_sglang_makes():
    functions = {}
    for path in *CURRENT, *STOOD_IN:
        for name in (*ALIASES[path].names, *ALIASES[path].overrides):
            function = getattr(import_module(path), name)
            functions[f"{path}.{name}"] = made.ours if (made := replacement_of(function)) else function
    calls = calls_to("sglang", functions)
    # Token packing, which SGLang uses only if the fork itself offers it. Such a call goes back to the fork.
    calls = [call._replace(keywords=tuple(set(call.keywords) - {"heads_per_group"})) for call in calls]
    assert [why for call in calls if (why := why_unbound(call, functions[call.target]))] == []
    called = {call.target for call in calls}
    assert {
        "flash_mla.flash_mla_with_kvcache",
        "flash_mla.flash_mla_sparse_fwd",
        "flash_mla.get_mla_decoding_metadata",
        "vsa.video_sparse_attn",
        "flashinfer.mm_fp4",
    } <= called
    replaced = {path for path in CURRENT if path.startswith("sglang.") and not ALIASES[path].hook}
    assert replaced <= {target.rpartition(".")[0] for target in called}


def test_ours_takes_every_call_of_the_indexer_in_libraries_that_are_not_loaded():
    kernel, functions = dropin.load("indexer"), {}
    for path, module in ("deep_gemm", "deep_gemm"), ("sgl_kernel.top_k", "sgl_kernel"):
        alias = ALIASES[path]
        for name in (*alias.names, *alias.defaults):
            adapter = alias.adapters.get(name)
            functions[f"{module}.{name}"] = adapter(kernel, None) if adapter else getattr(kernel, name)
    calls = calls_to("sglang", functions)
    assert [why for call in calls if (why := why_unbound(call, functions[call.target]))] == []
    assert {call.target for call in calls} == functions.keys()


def test_the_doctor_misses_nothing(capsys):
    doctor.doctor()
    report = capsys.readouterr().out
    assert "kernels 0.14.1" in report and "Plugins: on" in report and "decode_attention_fwd: replaced" in report
    assert "MISSED" not in report and "HANDED BACK" not in report, report
