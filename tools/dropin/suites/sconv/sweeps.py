"""The curves of `dropin bench --sweep`."""

from functools import partial
from types import ModuleType

from ...workload import Curve, Workload
from .benchmarks import alone
from .cases import Decode, Prefill
from .dense import Dense

_CHANNELS = (1000, 1024, 1536, 3000, 4096, 6143, 6144)


def _prefill(kernel: ModuleType, batch: int = 8, length: int = 512, channels: int = 6144) -> Workload:
    return alone(kernel, Prefill([length] * batch, channels=channels, irregular=False), 4 * batch * length * channels)


def _decode(kernel: ModuleType, batch: int = 256, channels: int = 6144) -> Workload:
    return alone(kernel, Decode(batch, channels=channels, irregular=False), 16 * batch * channels)


def _dense(kernel: ModuleType, length: int) -> Workload:
    return alone(kernel, Dense(4, 2048, length), 5 * 4 * 2048 * length * 4)


def cases() -> dict[str, Curve]:
    return {
        "prefill-length": Curve.of(_prefill, length=(1, 4, 17, 64, 100, 129, 512, 2048)),
        "prefill-batch": Curve.of(partial(_prefill, length=33), batch=(1, 3, 16, 100, 128, 512)),
        "prefill-channels": Curve.of(_prefill, channels=_CHANNELS),
        "decode-batch": Curve.of(_decode, batch=(1, 7, 32, 100, 256, 1000)),
        "decode-channels": Curve.of(_decode, channels=_CHANNELS),
        "dense-train-length": Curve.of(_dense, length=(3, 100, 511, 512, 2048)),
    }
