"""The product of checked operands: the choice of path, and the bound on scratch."""

import os

import torch

from . import _runtime
from .blackwell import product as blackwell
from .layouts import Matrix, row_chunks
from .portable import product as portable
from .shared.results import Results

# With the portable path's decoded weights, this leaves a quarter of 1 GiB for the last chunk's remainder.
DECODED_ACTIVATION_BYTES = 512 << 20

_FP4_ARCHITECTURES = ("sm_100", "sm_103", "sm_120", "sm_121")


def _tensor_cores_allowed(device: _runtime.Device) -> bool:
    choice = os.environ.get("DROPIN_FP4_TENSOR_CORES") or "0"
    if choice not in ("0", "1"):
        raise ValueError(f"DROPIN_FP4_TENSOR_CORES must be '0' or '1', got {choice!r}")
    return choice == "1" and device.arch in _FP4_ARCHITECTURES and os.environ.get("DROPIN_BACKEND") != "portable"


def multiply(x: Matrix, weights: Matrix, results: Results) -> None:
    """Write `alpha * x @ weights.T + bias`."""
    device = _runtime.describe_device(results.out.device)
    on_hopper, on_tensor_cores = _runtime.hopper_allowed(device), _tensor_cores_allowed(device)
    if results.out.numel() == 0:
        return
    with torch.cuda.device_of(results.out):
        if on_tensor_cores and x.scales is not None:
            blackwell.multiply(x, weights, results)
            return
        path = portable.multiply
        if on_hopper:
            from .hopper import launch as hopper

            if hopper.can_multiply(weights):
                path = hopper.multiply
        parts = 1 + 2 * x.rows * x.depth // DECODED_ACTIVATION_BYTES
        if parts == 1:
            path(x, weights, results, device)
            return
        for rows in row_chunks(x.rows, parts):
            path(x.part(rows), weights, results.part(rows, slice(None)), device)
