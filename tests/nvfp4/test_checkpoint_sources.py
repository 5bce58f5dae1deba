"""Paths, folders and handles; damaged files; the memory that loading takes."""

import json
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ..harness.processes import output_of
from .checkpoint_tools import decoded, distance, marker, quantized


@pytest.fixture
def saved(nvfp4, tmp_path):
    tensors, weights = quantized(nvfp4)
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors", weights


def test_paths(nvfp4, saved):
    file, weights = saved
    (file.parent / "._model.safetensors").write_bytes(b"\0\5\26\7")
    for path in (file, str(file), file.parent):
        assert distance(decoded(nvfp4, nvfp4.NVFP4Linear.from_checkpoint(path, "q")), weights) < 1e-6


def test_codes_saved_as_float4(nvfp4, tmp_path):
    tensors, weights = quantized(nvfp4)
    save_file(tensors | {"q.weight": tensors["q.weight"].view(torch.float4_e2m1fn_x2)}, tmp_path / "file")
    assert distance(decoded(nvfp4, nvfp4.NVFP4Linear.from_checkpoint(tmp_path / "file", "q")), weights) < 1e-6


def test_layers_of_many_bands(nvfp4, tmp_path, monkeypatch):
    monkeypatch.setattr(nvfp4.checkpoints.assembly, "_BAND_BYTES", 1)
    (q, q_weights), (k, k_weights) = quantized(nvfp4, 130, 80), quantized(nvfp4, 270, 80, "k", True, True)
    save_file(q | k | {"k.comfy_quant": marker()}, tmp_path / "file")
    layer = nvfp4.NVFP4Linear.from_checkpoint(tmp_path / "file", "q", "k")
    assert distance(decoded(nvfp4, layer), torch.cat([q_weights, k_weights])) < 1e-6


def test_a_layer_may_lie_in_several_shards(nvfp4, saved):
    file, weights = saved
    index, other = file.parent / "model.safetensors.index.json", file.parent / "other.safetensors"
    save_file({"q.bias": torch.ones(256)}, other)
    index.write_text(json.dumps({"weight_map": dict.fromkeys(load_file(file), file.name) | {"q.bias": other.name}}))
    for path in (index, file.parent, file):
        layer = nvfp4.NVFP4Linear.from_checkpoint(path, "q")
        assert distance(decoded(nvfp4, layer), weights) < 1e-6 and torch.equal(layer.bias, torch.ones(256))


def test_only_the_layers_shards_are_needed(nvfp4, saved):
    file, weights = saved
    index = file.parent / "model.safetensors.index.json"
    shards = dict.fromkeys(load_file(file), file.name) | {"k.weight": "absent.safetensors"}
    index.write_text(json.dumps({"weight_map": shards}), encoding="utf-8-sig")
    assert distance(decoded(nvfp4, nvfp4.NVFP4Linear.from_checkpoint(file.parent, "q")), weights) < 1e-6
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        nvfp4.NVFP4Linear.from_checkpoint(file.parent, "k")
    index.write_text(json.dumps({"weight_map": shards | {"q.bias": file.name}}))
    with pytest.raises(ValueError, match=r"index puts q.bias in .*model.safetensors"):
        nvfp4.NVFP4Linear.from_checkpoint(file.parent, "q")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "is truncated: it has 0 bytes"),
        (lambda content: content[:40], "is truncated.*its header alone"),
        (lambda content: content[:-1], r"is truncated: it has \d+ of \d+ bytes"),
        (lambda content: content[:12] + b"\xff" + content[13:], "is not valid JSON"),
        (lambda content: content.replace(b"data_offsets", b"data_offset_"), "does not describe tensors"),
        (lambda content: content.replace(b"[256,64]", b"[256,32]"), "a size that its shape belies"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda content: b"PK\3\4" + content, "torch.save"),
        (lambda content: b"<!DOCTYPE html>", "is not a safetensors file$"),
    ],
)
def test_damaged_files(nvfp4, saved, damage, message):
    file, _ = saved
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.safetensors.*{message}"):
        nvfp4.NVFP4Linear.from_checkpoint(file, "q")


def test_wrong_places(nvfp4, saved, tmp_path):
    file, load = saved[0], nvfp4.NVFP4Linear.from_checkpoint
    with pytest.raises(FileNotFoundError, match="nvidia/model does not exist"):
        load("nvidia/model", "q")
    with pytest.raises(TypeError, match=r"tensors must be a mapping, a path or a safe_open handle, got list"):
        load([file], "q")
    with pytest.raises(TypeError, match=r'handle from safe_open\(file, "pt"\)'):
        load(safe_open(file, "np"), "q")
    with pytest.raises(ValueError, match="no NVFP4 layer 'k'"):
        load(file, "k")
    twin = tmp_path / "twin.safetensors"
    twin.write_bytes(file.read_bytes())
    with pytest.raises(ValueError, match=r"is in both .*model.safetensors and .*twin.safetensors"):
        load(tmp_path, "q")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config.json is not valid JSON"):
        load(file, "q")
    (tmp_path / "pipeline" / "transformer").mkdir(parents=True)
    twin.rename(tmp_path / "pipeline" / "transformer" / twin.name)
    with pytest.raises(FileNotFoundError, match=r"pass one of \['transformer'\]"):
        load(tmp_path / "pipeline", "q")


def test_shared_codes_are_never_written(nvfp4, device):
    tensors = {key: tensor.to(device) for key, tensor in quantized(nvfp4)[0].items()}
    before = tensors["q.weight"].clone()
    layer = nvfp4.NVFP4Linear.from_checkpoint(tensors, "q")
    assert layer.codes.data_ptr() == tensors["q.weight"].data_ptr()
    layer.load_state_dict(nvfp4.NVFP4Linear(128, 256, bias=False, quantize_input=True).state_dict())
    assert not layer.codes.any() and torch.equal(tensors["q.weight"], before)


MEASURE = """
import re, sys
from pathlib import Path
import dropin
from safetensors import safe_open
from safetensors.torch import load_file

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

load, folder = dropin.load("nvfp4").NVFP4Linear.from_checkpoint, Path(sys.argv[1])
ways = {
    "path": lambda file: [load(file, name) for name in "qk"],
    "fused, ComfyUI": lambda file: load(file.with_suffix(".comfy"), "q", "k"),
    "mapping": lambda file: (tensors := load_file(file), [load(tensors, name) for name in "qk"]),
    "handle": lambda file: (handle := safe_open(file, "pt"), [load(handle, name) for name in "qk"]),
}
kept = [way(folder / "small.plain") for way in ways.values()]
for name, way in ways.items():
    before = kilobytes("VmRSS")
    kept.append(way(folder / "large.plain"))
    for layer in kept[-1][1] if isinstance(kept[-1], tuple) else ():
        layer.codes.max()
    print(name, (kilobytes("VmHWM") - before) * 1024 / (folder / "large.plain").stat().st_size, sep=":")
"""


@pytest.mark.host
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_file(tmp_path):
    for size, rows in (("small", 128), ("large", 16384)):
        tensors = {}
        for name in "qk":
            tensors[f"{name}.weight"] = torch.full((rows, 2048), 0x27, dtype=torch.uint8)
            tensors[f"{name}.weight_scale"] = torch.ones(rows, 256).to(torch.float8_e4m3fn)
            tensors[f"{name}.weight_scale_2"] = torch.ones(())
        save_file(tensors, tmp_path / f"{size}.plain")
        save_file(tensors | {f"{name}.comfy_quant": marker() for name in "qk"}, tmp_path / f"{size}.comfy")
    peaks = dict(line.split(":") for line in output_of("-c", MEASURE, tmp_path).splitlines())
    print(peaks)
    assert len(peaks) == 4 and all(0.9 < float(peak) < 1.3 for peak in peaks.values()), peaks
