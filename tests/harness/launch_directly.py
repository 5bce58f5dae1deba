"""What reaches the driver from Triton's own launcher: `python -m tests.harness.launch_directly`."""

import ctypes
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from dropin.loading import load
from dropin.project import kernel_names

from .stand_in import fake_libcuda, pretend


class Call(NamedTuple):
    x: torch.Tensor
    count: int


class Source(NamedTuple):
    tiles: Any
    absent: Any
    one: Any
    second_row: Any


@gluon.jit
def probe(source, scratch, count, scale, STAGES: gl.constexpr):
    tile = gl.allocate_shared_memory(source.tiles.dtype, source.tiles.block_type.shape, source.tiles.layout)
    start_store(source.tiles, [0, 0], tile)


start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

# A tensor map with its two sizes and two strides, then the other arguments that are not constants.
PARAMETERS = ("4Q", "i", "i", "q", "q", "Q", "Q", "q", "f")


def main():
    kernel = load(kernel_names()[0])
    pretend(kernel, "sm_90")
    runtime, launches = kernel._runtime, []

    def plan(plan, call):
        tiles = runtime.Descriptor(call.x, [8, 64], gl.NVMMASharedLayout(128, 16, 2))
        source, scratch = Source(tiles, None, 1, call.x[1]), call.x.new_empty(call.x.shape[0])
        arguments = {"source": source, "scratch": scratch, "count": call.count * 2**32, "scale": 0.5, "STAGES": 2}
        plan.launch(probe, (call.x.shape[0], 2), runtime.Options(), **arguments)

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
    def record(config, name, parameters):
        raw = [(form, ctypes.string_at(parameters[i], struct.calcsize(form))) for i, form in enumerate(PARAMETERS)]
        launches.append((name, config[:4], [value for each in raw for value in struct.unpack(*each)]))

    ctypes.c_void_p.in_dll(fake_libcuda(), "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    if sys.argv[1:] == ["untested"]:  # as on ROCm, the launcher is then called through its Python
        runtime.launch.is_tested = lambda _: False
    operation = runtime.Operation(Call, plan, growing=("x", "count"))
    for rows, count in ((9, 3), (11, 5), (11, 6)):
        x = torch.empty(rows, 128, dtype=torch.bfloat16)[:, :64]
        # Each is a new thread's first CUDA work.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(operation.run, Call(x, count)).result()
        name, config, values = launches.pop()
        assert (name, config) == (b"probe", [rows, 2, 1, 128])
        assert values.pop(9) % 16 == 0
        start = x.data_ptr()
        assert values == [start, 64, rows, 256, rows, 64, 128, 1, start + 256, count * 2**32, 0.5], values
    assert [len(runs) for runs in operation._runs.values()] == [1]


if __name__ == "__main__":
    main()
