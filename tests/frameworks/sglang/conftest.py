"""This process is reached as a worker is: through SGLang's own plugin loader."""

import os
import tempfile
import warnings

import pytest
import torch

import dropin

_SCRATCH = tempfile.TemporaryDirectory(prefix="dropin-sglang-")
os.environ.update(
    DROPIN_KERNELS="1",
    FLASHINFER_WORKSPACE_BASE=_SCRATCH.name,
    SGLANG_CACHE_DIR=_SCRATCH.name,
    # Nothing may leave this machine.
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

from sglang.srt.plugins import load_plugins  # noqa: E402

load_plugins()


@pytest.fixture(autouse=True)
def _nothing_is_handed_back():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dropin hands")
        yield


@pytest.fixture
def mla():
    return dropin.load("flash-mla")
