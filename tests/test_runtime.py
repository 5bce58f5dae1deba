"""The choice of path, in the `_runtime` that every kernel shares."""

import warnings
from types import SimpleNamespace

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
def test_only_a_real_hopper_takes_its_path(why_not_hopper, monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    assert [target for target in TARGETS if why_not_hopper(target) is None] == ["sm_90"]
    assert why_not_hopper("sm_86") == "it needs sm_90, and the GPU is sm_86"
    assert why_not_hopper("sm_90", backend="interpreter") == "Triton's interpreter is on"


def test_ampere_serves_every_other_nvidia_card_from_sm_80(runtime):
    devices = [runtime.Device(*fields) for fields in (*TARGETS.values(), ("cuda", "sm_75", 40, 65536))]
    served = [device.arch for device in devices if runtime.paths.unavailable("ampere", device) is None]
    assert served == ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"]


@pytest.mark.parametrize("target", [target for target in TARGETS if target.startswith("sm_")])
def test_an_override_brings_that_cards_shared_memory(runtime, target):
    hopper, card = runtime.Device(*TARGETS["sm_90"]), runtime.Device(*TARGETS[target])
    acting = runtime.device.acting_as(hopper, target.replace("_", ""))
    assert acting == card._replace(multiprocessors=hopper.multiprocessors)
    assert runtime.Options().for_triton(acting)["arch"] == target.replace("_", "")


def test_an_override_adds_no_shared_memory(runtime):
    assert runtime.device.acting_as(runtime.Device(*TARGETS["sm_86"]), "sm80").shared_memory == 101376


def test_an_override_refuses_a_binary_that_the_card_could_not_load(runtime, monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm86")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(runtime.device, "describe_device", lambda _: runtime.Device(*TARGETS["sm_86"]))
    monkeypatch.setattr(runtime.launch, "compiled", lambda _: SimpleNamespace(metadata=SimpleNamespace(shared=101377)))
    with pytest.raises(triton.OutOfResources, match=r"101377.*101376"):
        runtime.launch.launcher_of(None)


def test_a_misspelt_override_is_refused(runtime):
    with pytest.raises(ValueError, match=r"TRITON_OVERRIDE_ARCH .* got 'sm_86'"):
        runtime.device.acting_as(runtime.Device(*TARGETS["sm_90"]), "sm_86")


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
def test_untested_triton_warns_once_and_only_where_it_costs_a_path(why_not_hopper, monkeypatch, version):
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
