"""The cases of `dropin bench`: Inkling's convolution, with no padding and a history for every sequence."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from ...problem import Case
from ...workload import Peer, Workload
from .cases import Decode, DecodeMetadata, ExtendMetadata, Prefill, SaveWindows, Update
from .dense import Dense

_SGLANG = Peer("SGLang", "sglang.srt.models.inkling_common.kernels.sconv", lambda peer, problem: problem.bind(peer))
_ROW_BYTES = 2 * 6144
_SHORT_REPEATS = 20


def serve(kernel: ModuleType, case: Case, size: int, repeats: int = _SHORT_REPEATS) -> Workload:
    return Workload(case.build(kernel), flops=0, bytes=size, peers=[_SGLANG], repeats=repeats)


def alone(kernel: ModuleType, case: Case, size: int, repeats: int = 1) -> Workload:
    return Workload(case.build(kernel), flops=0, bytes=size, peers=[], repeats=repeats)


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    def prefill(batch: int, length: int, channels: int, repeats: int) -> Callable[[ModuleType], Workload]:
        case = Prefill([length] * batch, channels=channels, irregular=False)
        return partial(serve, case=case, size=4 * batch * length * channels, repeats=repeats)

    def decode(batch: int, channels: int) -> Callable[[ModuleType], Workload]:
        return partial(serve, case=Decode(batch, channels=channels, irregular=False), size=16 * batch * channels)

    update = Update([100] * 64, channels=6144, irregular=False)
    windows = SaveWindows(64, 4, channels=6144, irregular=False)
    dense, dense_bytes = partial(Dense, 4, 6144, 2048), 4 * 6144 * 2048 * 4
    return {
        "prefill-8x2048-d6144": prefill(8, 2048, 6144, 1),
        "prefill-128x100-d6144": prefill(128, 100, 6144, 1),
        "prefill-8x2048-d1024": prefill(8, 2048, 1024, 1),
        "prefill-1x512-d1024": prefill(1, 512, 1024, _SHORT_REPEATS),
        "verify-64x4-d6144": prefill(64, 4, 6144, _SHORT_REPEATS),
        **{f"decode-b{batch}-d6144": decode(batch, 6144) for batch in (1, 32, 256)},
        "decode-b256-d1024": decode(256, 1024),
        "decode-metadata-b256": partial(serve, case=DecodeMetadata(256, irregular=False), size=30 * 256),
        "extend-metadata-8x2048": partial(serve, case=ExtendMetadata([2048] * 8, 1, irregular=False), size=4 << 14),
        "update-b64-d6144": partial(alone, case=update, size=64 * 6 * _ROW_BYTES, repeats=_SHORT_REPEATS),
        "windows-64x4-d6144": partial(alone, case=windows, size=64 * 19 * _ROW_BYTES, repeats=_SHORT_REPEATS),
        "dense-forward-4x2048-d6144": partial(alone, case=dense(differentiated=False), size=2 * dense_bytes),
        "dense-train-4x2048-d6144": partial(alone, case=dense(), size=5 * dense_bytes),
    }
