"""The indexer under DeepGEMM's and FlashInfer's names. The originals here have their releases' signatures."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dropin
from dropin import doctor
from dropin.aliases import deep_gemm as table
from dropin.aliases import overlay

pytestmark = pytest.mark.usefixtures("site")

_SHARED = """
def fp8_gemm_nt(): return "theirs"
def get_num_sms(): return 7
def get_paged_mqa_logits_metadata(context_lens, block_kv, num_sms):
    if block_kv != 64: raise RuntimeError("block_kv == 64")
    return "their schedule"
"""
_PREFILL = "q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end"
_DECODE = "q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len"
RELEASES = {
    "older": f"""
def fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits=False, max_seqlen_k=0): return "theirs"
def fp8_fp4_mqa_logits({_PREFILL}, clean_logits=False, max_seqlen_k=0, logits_dtype=None): return "theirs"
def fp8_fp4_paged_mqa_logits({_DECODE}, clean_logits=False, logits_dtype=None, indices=None): return schedule_meta
""",
    "newer": f"""
def fp8_fp4_mqa_logits({_PREFILL}, max_seqlen_k, schedule_meta=None): return "theirs"
def fp8_fp4_paged_mqa_logits({_DECODE}, indices=None): return schedule_meta
""",
    "unsigned": """
def fp8_fp4_mqa_logits(*args, **kwargs): return "theirs"
def fp8_fp4_paged_mqa_logits(*args, **kwargs): return args[5]
""",
}
Q, OPERANDS = ("q", None), ("kv", "weights", "start", "end")
ROWS = torch.zeros(1, dtype=torch.int32)


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.setattr(table.SCHEDULES, "refusals", {})
    monkeypatch.setattr(table, "cuda_major", lambda: 9)

    def install(release):
        if release:
            site("deep_gemm/__init__.py", _SHARED + RELEASES[release])
        dropin.install("indexer")
        return importlib.import_module("deep_gemm")

    return install


@pytest.fixture
def echo(monkeypatch):
    """A kernel that returns the options that it is given."""
    kernel = SimpleNamespace(
        fp8_mqa_logits=lambda *args: args[5:],
        fp8_paged_mqa_logits=lambda *args: args[7:],
        get_paged_mqa_logits_metadata=lambda *args: "our schedule",
        get_num_sms=None,
    )
    monkeypatch.setattr(overlay, "load", lambda name: kernel)


@pytest.mark.parametrize("release", [None, *RELEASES])
def test_each_generations_options_keep_their_meaning(installed, echo, release):
    deep_gemm = installed(release)

    def prefill(*args, **kwargs):
        return deep_gemm.fp8_fp4_mqa_logits(Q, *OPERANDS, *args, **kwargs)

    def decode(*args, **kwargs):
        return deep_gemm.fp8_fp4_paged_mqa_logits(Q, *OPERANDS, "schedule", 9, *args, **kwargs)

    assert prefill(max_seqlen_k=8) == (False, 8)
    assert decode(indices=ROWS) == (False, ROWS)
    if release != "newer":
        assert prefill() == (release != "older", 0)
        assert prefill(True) == prefill(clean_logits=True) == (True, 0)
        assert prefill(False, 8, torch.float32) == (False, 8)
        assert decode(True, torch.float32, ROWS) == (True, ROWS)
    if release != "older":
        assert prefill(1) == prefill(1, None) == prefill(np.int64(1), torch.zeros(8, 2)) == (False, 1)
        assert decode(ROWS) == (False, ROWS)


@pytest.mark.parametrize("option", [torch.tensor(8), torch.tensor([8]), 8.0], ids=repr)
def test_a_width_of_an_unknown_type_goes_back(installed, echo, option):
    with pytest.warns(UserWarning, match=r"dropin hands .*by position"):
        assert installed("unsigned").fp8_fp4_mqa_logits(Q, *OPERANDS, option) == "theirs"


@pytest.mark.parametrize("option", [1, np.int64(1), torch.tensor(1)], ids=repr)
def test_decode_refuses_a_number_by_position(installed, echo, option):
    with pytest.raises(NotImplementedError, match="by position"):
        installed(None).fp8_fp4_paged_mqa_logits(Q, *OPERANDS, "schedule", 9, option)


def test_the_forks_own_keywords_and_the_rest_of_it(installed, echo):
    deep_gemm = installed("older")
    assert deep_gemm.fp8_mqa_logits("q", "kv", "weights", ks=0, ke=1) == (False, 0)
    assert (deep_gemm.fp8_gemm_nt(), deep_gemm.get_num_sms()) == ("theirs", 7)


@pytest.mark.parametrize("release", RELEASES)
def test_fp4_goes_back_with_deep_gemms_own_schedule(installed, echo, release):
    deep_gemm = installed(release)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(torch.ones(1, 1), 64, 7)
    with pytest.warns(UserWarning, match=r"dropin hands .*MXFP4"):
        assert deep_gemm.fp8_fp4_paged_mqa_logits(("q", "scales"), *OPERANDS, schedule, 9) == "their schedule"


def test_16_bit_logits_go_back(installed, echo):
    with pytest.warns(UserWarning, match=r"dropin hands .*logits_dtype"):
        assert installed("older").fp8_fp4_mqa_logits(Q, *OPERANDS, False, 0, torch.bfloat16) == "theirs"


@pytest.mark.filterwarnings("ignore:dropin hands")
@pytest.mark.parametrize(("q", "keywords"), [(("q", "scales"), {}), (Q, {"novelty": 1})])
def test_our_schedule_never_reaches_deep_gemm(installed, echo, q, keywords):
    deep_gemm = installed("unsigned")
    schedule = deep_gemm.get_paged_mqa_logits_metadata(torch.ones(1, 1), 16, 7)
    assert schedule == "our schedule"
    with pytest.raises(NotImplementedError, match=r"made no schedule.*block_kv == 64"):
        deep_gemm.fp8_fp4_paged_mqa_logits(q, *OPERANDS, schedule, 9, **keywords)


def test_blackwell_keeps_deep_gemm(installed, echo, monkeypatch):
    monkeypatch.setattr(table, "cuda_major", lambda: 10)
    assert installed("newer").fp8_fp4_mqa_logits(Q, *OPERANDS, 8) == "theirs"


@pytest.mark.parametrize("server", ["sglang", "vllm"])
def test_there_is_no_stand_in_beside_a_server(site, server):
    site(f"{server}/__init__.py")
    dropin.install()
    assert importlib.util.find_spec("deep_gemm") is None


def test_the_doctor_expects_only_some_names_of_a_release(site, capsys, load_kernel, monkeypatch):
    monkeypatch.setattr(doctor, "load", load_kernel)
    monkeypatch.setattr(doctor, "packages_distributions", dict)
    monkeypatch.setattr(table, "cuda_major", lambda: 9)
    site("deep_gemm/__init__.py", _SHARED + RELEASES["newer"])
    doctor.doctor()
    report = capsys.readouterr().out
    assert "\nindexer: " in report and "MISSED" not in report
    assert "fp8_mqa_logits: added\n" in report and "fp8_fp4_mqa_logits: replaced\n" in report


def test_code_written_for_deep_gemm_and_flashinfer_runs(device):
    dropin.install()
    import deep_gemm
    import flashinfer

    q, keys = (torch.ones(*rows, 128, device=device).to(torch.float8_e4m3fn) for rows in ((1, 2), (4,)))
    scales, weights = torch.tensor([9.0, 1, 3, 2], device=device), torch.ones(1, 2, device=device)
    start, end = torch.tensor([[1], [4]], dtype=torch.int32, device=device)
    logits = deep_gemm.fp8_fp4_mqa_logits((q, None), (keys, scales), weights, start, end, 3)
    assert logits.tolist() == [[256, 768, 512]]
    assert flashinfer.top_k_ragged_transform(logits, start, end - start, 1).tolist() == [[2]]
    assert not hasattr(deep_gemm, "fp8_gemm_nt")
