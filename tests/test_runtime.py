"""The choice of path, in the `_runtime.py` that every kernel shares."""

import warnings

import pytest
import torch
import triton

from dropin.project import kernel_names

from .harness.targets import TARGETS


@pytest.fixture
def runtime(load_kernel, monkeypatch):
    monkeypatch.delenv("DROPIN_BACKEND", raising=False)
    runtime = load_kernel(kernel_names()[0])._runtime
    runtime._gluon_supported.cache_clear()
    return runtime


@pytest.fixture
def hopper(runtime):
    return runtime.Device(*TARGETS["sm_90"])


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0+git1a2b3c", "3.9.0"])
def test_only_a_real_hopper_takes_gluon(runtime, hopper, monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    assert [name for name, target in TARGETS.items() if runtime.hopper_allowed(runtime.Device(*target))] == ["sm_90"]
    assert not runtime.hopper_allowed(hopper._replace(backend="interpreter"))


def test_backend_is_read_at_each_call(runtime, hopper, monkeypatch):
    for value, allowed in (("portable", False), ("auto", True), ("", True)):
        monkeypatch.setenv("DROPIN_BACKEND", value)
        assert runtime.hopper_allowed(hopper) == allowed


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_unknown_backend_is_an_error_on_any_gpu(runtime, monkeypatch, target):
    monkeypatch.setenv("DROPIN_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"DROPIN_BACKEND .* got 'fast'"):
        runtime.hopper_allowed(runtime.Device(*TARGETS[target]))


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "4.0.0"])
def test_untested_triton_warns_once_and_only_on_hopper(runtime, hopper, monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not runtime.hopper_allowed(runtime.Device(*TARGETS["sm_80"]))
        assert caught == []
        assert [runtime.hopper_allowed(hopper) for _ in range(3)] == [False] * 3
    assert [f"found {version}" in str(warning.message) for warning in caught] == [True]


def test_cpu_tensors_need_the_interpreter(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    with pytest.raises(ValueError, match=r"must be on a GPU .* got cpu"):
        runtime.describe_device.__wrapped__(torch.device("cpu"))


@pytest.mark.gpu
def test_description_agrees_with_torch(runtime):
    device = runtime.describe_device(torch.device("cuda", 0))
    assert device.multiprocessors == torch.cuda.get_device_properties(0).multi_processor_count
    if device.arch in TARGETS:
        assert device.shared_memory == runtime.Device(*TARGETS[device.arch]).shared_memory
