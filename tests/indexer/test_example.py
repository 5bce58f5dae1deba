import runpy

import pytest
import torch

from dropin.project import ROOT


@pytest.mark.slow
def test_prefill_and_decode_follow_the_references(indexer, load_kernel, device):
    example = runpy.run_path(str(ROOT / "examples/sparse_attention_layer.py"))
    sizes = example["FULL" if device == "cuda" else "TINY"]
    with torch.device(device):
        names, shared, errors = zip(*example["run"](indexer, load_kernel("flash-mla"), sizes), strict=True)

    assert names[:3] == ("prefill", "decode 0", "decode 1")
    assert min(shared) >= example["LEAST_SHARED_KEYS"] and max(errors) <= example["MOST_ERROR"]
