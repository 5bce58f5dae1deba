"""The choice of path, in the `_runtime` that every kernel shares."""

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
    runtime.paths._gluon_fault.cache_clear()
    return runtime


@pytest.fixture
def why_not_hopper(runtime):
    return lambda target, **changes: runtime.paths.unavailable(
        "hopper", runtime.Device(*TARGETS[target])._replace(**changes)
    )


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0+git1a2b3c", "3.9.0"])
def test_only_a_real_hopper_takes_gluon(why_not_hopper, monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    assert [target for target in TARGETS if why_not_hopper(target) is None] == ["sm_90"]
    assert why_not_hopper("sm_86") == "it needs sm_90, and the GPU is sm_86"
    assert why_not_hopper("sm_90", backend="interpreter") == "Triton's interpreter is on"


def test_backend_is_read_at_each_call(why_not_hopper, monkeypatch):
    for value, reason in (("portable", "DROPIN_BACKEND is 'portable'"), ("auto", None), ("", None)):
        monkeypatch.setenv("DROPIN_BACKEND", value)
        assert why_not_hopper("sm_90") == reason


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_unknown_backend_is_an_error_on_any_gpu(why_not_hopper, monkeypatch, target):
    monkeypatch.setenv("DROPIN_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"DROPIN_BACKEND .* got 'fast'"):
        why_not_hopper(target)


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "4.0.0"])
def test_untested_triton_warns_once_and_only_on_hopper(why_not_hopper, monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert why_not_hopper("sm_80")
        assert caught == []
        assert [why_not_hopper("sm_90") for _ in range(3)] == [f"it needs Triton 3.6 to 3.9, found {version}"] * 3
    assert [f"found {version}" in str(warning.message) for warning in caught] == [True]


def test_a_choice_reads_as_a_sentence(runtime):
    choice = runtime.Choice("product", "portable", {"hopper": "K is 48"})
    assert str(choice) == "product: portable; not hopper, since K is 48"


def test_cpu_tensors_need_the_interpreter(runtime, monkeypatch):
    monkeypatch.setattr(runtime.device, "INTERPRETED", False)
    with pytest.raises(ValueError, match=r"must be on a GPU .* got cpu"):
        runtime.device.describe_device.__wrapped__(torch.device("cpu"))


@pytest.mark.gpu
def test_description_agrees_with_torch(runtime):
    device = runtime.device.describe_device(torch.device("cuda", 0))
    assert device.multiprocessors == torch.cuda.get_device_properties(0).multi_processor_count
    if device.arch in TARGETS:
        assert device.shared_memory == runtime.Device(*TARGETS[device.arch]).shared_memory
