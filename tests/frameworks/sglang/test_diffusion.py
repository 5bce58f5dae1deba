"""SGLang's diffusion side, which has its own plugins."""

import sys
from importlib import import_module
from unittest import mock

import torch

import dropin

from ...harness.processes import output_of

BACKEND = "sglang.multimodal_gen.runtime.layers.attention.backends.video_sparse_attn"


def test_its_own_loader_reaches_a_fresh_process():
    script = """
from importlib.util import find_spec
from sglang.multimodal_gen.runtime.platforms.plugins import load_plugins
before = find_spec("vsa")
load_plugins()
from vsa import block_sparse_attn
print(before, block_sparse_attn.__module__.startswith("_vsa_"))
"""
    assert output_of("-c", script).splitlines()[-1] == "None True"


def test_the_sparse_attention_backend():
    import_module(BACKEND)
    del sys.modules[BACKEND]
    with mock.patch.object(torch.cuda, "is_available", lambda: True):  # or it does not look for `vsa`
        backend = import_module(BACKEND)
    grid = (4, 6, 5)
    metadata = backend.VideoSparseAttentionMetadataBuilder().build(0, grid, (1, 1, 1), 0.5, torch.device("cpu"))
    attention = object.__new__(backend.VideoSparseAttentionImpl)
    inputs = torch.randn(4, 4 * 6 * 5, 2, 64).half()

    tiled = attention.preprocess_qkv(inputs, metadata).chunk(4)
    out = attention.postprocess_output(attention.forward(*tiled, metadata), metadata)

    q, k, v, gate = inputs.chunk(4)
    expected = dropin.load("vsa").reference.video_attention_bshd(q, k, v, grid, 0.5, gate)
    torch.testing.assert_close(out.double(), expected.double(), atol=4e-3, rtol=4e-3)
