"""The calls that the kernels take, and their launches."""

from ..._runtime import Device
from ..scoring import Scoring


def declines(call: Scoring, device: Device) -> str | None:
    return "it has no kernel for this call"
