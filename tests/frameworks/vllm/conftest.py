"""This process has dropin installed before vLLM is imported. `test_server` has the plugin do that in others."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

import dropin
from dropin.project import ROOT

_SCRATCH = tempfile.TemporaryDirectory(prefix="dropin-vllm-")
_PLATFORM = Path(_SCRATCH.name, "host-0.dist-info")
_PLATFORM.mkdir()
(_PLATFORM / "METADATA").write_text("Metadata-Version: 2.1\nName: host\nVersion: 0\n")
(_PLATFORM / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nhost = {__package__}:platform\n")
sys.path.append(_SCRATCH.name)

os.environ.update(
    PYTHONPATH=os.pathsep.join([_SCRATCH.name, str(ROOT)]),
    PRETENDED_CAPABILITY="90",
    # With no driver, only this keeps vLLM from switching Triton off.
    CUDA_VISIBLE_DEVICES="",
    VLLM_CACHE_ROOT=_SCRATCH.name,
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_USE_FUSED_MOE_GROUPED_TOPK="0",
    VLLM_DISABLE_SHARED_EXPERTS_STREAM="1",
    # Warming up would sample with a kernel that insists on a GPU.
    VLLM_CPU_CI_ENV="1",
    # Nothing may leave this machine.
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
dropin.install("vllm")


@pytest.fixture
def pretend(monkeypatch):
    """Sets the GPU's capability, such as 89."""
    return lambda capability: monkeypatch.setenv("PRETENDED_CAPABILITY", str(capability))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from .model import Checkpoint

    return Checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('rank')}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        yield
    distributed.cleanup_dist_env_and_memory()
