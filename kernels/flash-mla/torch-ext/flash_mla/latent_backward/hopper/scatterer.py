"""The role that multiplies out a slab of kv's gradient for every other block of keys, and adds it by atomics."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..._runtime.ptx import uniform
from ..gradients import SLAB
from ..rounds import KEY_BLOCK, Task, read_slots
from .protocol import Tiles, await_tiles, release_tiles

ROPE = constexpr(SLAB.value // 8)


@gluon.jit
def new_sums(WIDTH: constexpr) -> tensor:
    return gl.zeros([64, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.constexpr_function
def _atomics(count: int, head_dim: int) -> str:
    """Operands come `count` times: the sums, their keys' slots, and the address of slot 0's first channel.

    A thread's sums alternate in pairs between its two keys. The four lanes of a key hold 64 bytes of it at a time, but
    L2 adds whole lines faster. So where there are more, neighbouring keys' lanes trade every other run.
    """

    paired = count > 8

    def run_of(key: int, number: int) -> list[str]:
        return [f"${count + 8 * number + 2 * key + k}" for k in (0, 1, 4, 5)]

    def add(target: int, offset: int, values: list[str]) -> str:
        return f"@valid{target} red.global.add.v4.f32 [to{target} + {offset}], {{{', '.join(values)}}};"

    lines = [
        ".reg .pred odd, valid<2>; .reg .b32 lane, other, slot<2>, x<4>, y<4>; .reg .b64 start, to<2>;",
        "mov.u32 lane, %laneid; and.b32 other, lane, 4; setp.ne.u32 odd, other, 0;",
        f"and.b32 lane, lane, {7 if paired else 3}; mad.wide.u32 start, lane, 16, ${3 * count};",
    ]
    for key in (0, 1):
        own = f"${2 * count + 2 * key}"
        if paired:
            lines.append(f"shfl.sync.bfly.b32 other, {own}, 4, 31, -1;")
            lines.append(f"selp.b32 slot0, other, {own}, odd; selp.b32 slot1, {own}, other, odd;")
        for i, slot in enumerate(("slot0", "slot1") if paired else (own,)):
            lines.append(f"setp.ge.s32 valid{i}, {slot}, 0; mad.wide.s32 to{i}, {slot}, {4 * head_dim}, start;")
        for number in range(0, count // 8, 1 + paired):
            if not paired:
                lines.append(add(0, 64 * number, run_of(key, number)))
                continue
            for k, low, high in zip(range(4), run_of(key, number), run_of(key, number + 1), strict=True):
                lines.append(f"selp.b32 other, {low}, {high}, odd; shfl.sync.bfly.b32 other, other, 4, 31, -1;")
                lines.append(f"selp.b32 x{k}, other, {low}, odd; selp.b32 y{k}, {high}, other, odd;")
            lines += [add(i, 64 * number, [f"{name}{k}" for k in range(4)]) for i, name in enumerate("xy")]
    return "{\n" + "\n".join(lines) + "\n}"


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=r"] * count + ["f"] * count + ["r"] * count + ["l"] * count)


@gluon.jit
def _add(sums: tensor, slots: tensor, start: tensor, HEAD_DIM: constexpr) -> None:
    COUNT: constexpr = sums.shape[1] // 2
    slots = gl.convert_layout(slots, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
    operands = (sums, slots[:, None], start.to(gl.int64))
    gl.inline_asm_elementwise(_atomics(COUNT, HEAD_DIM), _constraints(COUNT), operands, gl.int32, False, COUNT)


@gluon.jit
def scatter(
    tiles: Tiles,
    queries: gl.tuple,
    grads: shared_memory_descriptor,
    task: Task,
    starts: gl.tuple,
    scale: tensor,
    dkv: tensor,
    HEAD_DIM: constexpr,
    TURN: constexpr,
) -> None:
    key = gl.arange(0, KEY_BLOCK, gl.SliceLayout(1, new_sums(SLAB).type.layout))
    next_slots = read_slots(task, TURN * KEY_BLOCK + key)
    for block in range(TURN, uniform(tiles.blocks), 2):
        # A turn ahead, since a load queues behind the atomics.
        slots, next_slots = next_slots, read_slots(task, (block + 2) * KEY_BLOCK + key)
        weights, slopes = await_tiles(tiles, block)
        weights, slopes = weights.permute((1, 0)), slopes.permute((1, 0))
        pending = warpgroup_mma(slopes, queries[0], new_sums(SLAB), use_acc=False, is_async=True)
        if HEAD_DIM == 576:
            pending_rope = warpgroup_mma(slopes, queries[1], new_sums(ROPE), use_acc=False, is_async=True)
            sums, rope_sums = warpgroup_mma_wait(0, deps=[pending, pending_rope])
        else:
            sums = warpgroup_mma_wait(0, deps=[pending])
        pending = warpgroup_mma(weights, grads, sums * scale, is_async=True)
        if HEAD_DIM == 576:
            _add(rope_sums * scale, slots, dkv + starts[1], HEAD_DIM)
        sums = warpgroup_mma_wait(0, deps=[pending])
        release_tiles(tiles, block)
        _add(sums, slots, dkv + starts[0], HEAD_DIM)
