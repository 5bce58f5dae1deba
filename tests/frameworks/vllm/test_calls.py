"""Every name in our table is vLLM's, and every call that vLLM makes to one is a call that ours takes."""

import inspect
import os
from importlib import import_module

import pytest

from dropin.aliases import vllm, vllm_indexer
from dropin.aliases.replacements import replacement_of

from ...harness.processes import output_of
from ..calls import calls_to, is_defined, why_unbound

ALIASES = vllm.ALIASES | vllm_indexer.ALIASES
TARGETS = [f"{path}.{name}" for path, alias in ALIASES.items() for name in (*alias.names, *alias.overrides)]
BACKEND = "vllm.v1.attention.backends.mla.flashmla_sparse"


def current(target):
    path, _, name = target.rpartition(".")
    return getattr(import_module(path), name)


@pytest.mark.parametrize("path", [path for path in ALIASES if path not in vllm_indexer.GATED])
def test_the_module_is_vllms_and_has_every_name(path):
    assert "site-packages" in import_module(path).__file__
    assert [target for target in TARGETS if target.rpartition(".")[0] == path and not is_defined(target)] == []


def test_every_gate_that_is_opened_is_asked():
    """By their source, since some of these import torchvision."""
    for path in vllm_indexer.GATED:
        assert is_defined(f"{path}.has_deep_gemm"), path


def test_every_call_binds():
    calls = calls_to("vllm", TARGETS)
    files = {call.where.partition(":")[0].removeprefix("vllm/") for call in calls}
    assert files >= {f"v1/attention/backends/mla/{name}.py" for name in ("flashmla", "flashmla_sparse", "triton_mla")}
    assert files >= {f"models/deepseek_{name}/nvidia/flashmla.py" for name in ("v4", "v41")}
    assert files >= {f"model_executor/layers/{name}.py" for name in ("sparse_attn_indexer", "indexer_topk")}
    functions = {target: current(target) for target in TARGETS}
    ours = {target: made.ours if (made := replacement_of(one)) else one for target, one in functions.items()}
    assert [why for call in calls if (why := why_unbound(call, ours[call.target]))] == []


@pytest.mark.parametrize("target", [f"{path}.{name}" for path, alias in ALIASES.items() for name in alias.names])
def test_ours_has_every_parameter_of_the_original(target):
    made = replacement_of(current(target))
    assert inspect.signature(made.original).parameters.keys() <= inspect.signature(made.ours).parameters.keys()


def test_a_late_install_tells_the_placeholders_apart():
    """Without its extensions, vLLM gives one function that raises all these names."""
    script = f"""
import dropin, {BACKEND}
dropin.install("vllm")
from {BACKEND} import FlashMLASchedMeta, flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
print(flash_mla_sparse_fwd.__name__, flash_mla_with_kvcache.__name__)
print(type(get_mla_metadata()[0]) is FlashMLASchedMeta is dropin.load("flash-mla").FlashMLASchedMeta)
from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache
print(flash_mla_with_kvcache is dropin.load("flash-mla").flash_mla_with_kvcache)
"""
    printed = output_of("-c", script, environment=os.environ | {"WITHOUT_FLASHMLA": "1"}).split()
    assert printed[-4:] == ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "True", "True"]
