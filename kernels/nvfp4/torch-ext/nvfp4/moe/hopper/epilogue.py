"""From a job's sums, as the dense product's tuples, to its rows of the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor

from ..._runtime import Strided, address
from ..._runtime.ptx import opaque
from ...product.hopper.activations import arranged_place
from ...product.hopper.fragments import LINES, THREADS
from ...product.hopper.products import BAND_ROWS, as_matrix
from ..ending import activate
from ..layer import Weights
from ..sorting import Group

_STRIP = constexpr(32)  # rows


@gluon.jit
def lines() -> tensor:
    return gl.arange(0, LINES, gl.SliceLayout(1, THREADS))[:, None]


@gluon.jit
def finished(sums: gl.tuple, factor: tensor, limit: tensor, ENDING: constexpr) -> gl.tuple:
    """A gate's line and its up's are in neighbouring quads. They swap, so that each has both for one of two rows."""
    SWAP: constexpr = "shfl.sync.bfly.b32 $0, $1, 4, 31, -1;"
    values, is_odd = (), lines() % 2 == 1
    for i in gl.static_range(0, len(sums), constexpr(ENDING.alphas)):
        if ENDING.alphas == 1:
            values += (activate(None, sums[i] * factor, limit, ENDING),)
        else:
            first, second = sums[i] * factor, sums[i + 1] * factor
            got = gl.inline_asm_elementwise(SWAP, "=f,f", [gl.where(is_odd, first, second)], gl.float32, False, 1)
            values += (activate(gl.where(is_odd, got, first), gl.where(is_odd, second, got), limit, ENDING),)
    return values


@gluon.jit
def store_directly(
    values: gl.tuple, out: Strided, group: Group, first: tensor, weights: Weights, ENDING: constexpr
) -> None:
    """What an activation gives is arranged, for the next product."""
    EACH: constexpr = 2 // ENDING.alphas  # of a band's rows, in a thread
    line = opaque(lines())
    row = 2 * gl.arange(0, 4, gl.SliceLayout(0, THREADS))[None, :] + line % ENDING.alphas
    channel = (first + line) // ENDING.alphas
    pointers = address(out, (group.row + row,)) + (channel if ENDING.activation is None else arranged_place(channel))
    left = gl.where(channel < weights.channels, group.rows - row, 0)
    for i in gl.static_range(len(values)):
        later = i // EACH * BAND_ROWS + i % EACH
        gl.store(pointers + later * out.strides[0], values[i], later < left)


@gluon.constexpr_function
def _stored_layout(channels: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // channels, channels // 8], [8, 1], [1, 0])


@gluon.jit
def new_staging(out: Strided, TILE: constexpr, ENDING: constexpr) -> shared_memory_descriptor:
    """Slots for strips. A tile that stores directly gets a token, which is smaller than any buffer that PTX names."""
    DTYPE: constexpr = out.data.dtype.element_ty
    CHANNELS: constexpr = LINES // ENDING.alphas
    SLOTS: constexpr = TILE.staging * 1024 // (2 * _STRIP * CHANNELS)
    if SLOTS == 0:
        return gl.allocate_shared_memory(DTYPE, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    else:
        return gl.allocate_shared_memory(DTYPE, [SLOTS, _STRIP, CHANNELS], gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def _strip(values: gl.tuple, ENDING: constexpr) -> tensor:
    """[channel, row]."""
    matrix = as_matrix(values)
    if ENDING.alphas == 2:
        # From [channel, row % 2, pair of bands, thread, band].
        matrix = (
            matrix.reshape(LINES // 2, 2, len(values) // 2, 4, 2).permute(0, 2, 4, 3, 1).reshape(LINES // 2, _STRIP)
        )
    return matrix


@gluon.jit
def store_in_strips(
    values: gl.tuple,
    out: Strided,
    group: Group,
    first: tensor,
    weights: Weights,
    staging: shared_memory_descriptor,
    ENDING: constexpr,
) -> None:
    CHANNELS: constexpr = staging.shape[2]
    COUNT: constexpr = _STRIP // 4 // ENDING.alphas  # of the values, in a strip
    STORED: constexpr = _stored_layout(CHANNELS)
    channel = first // ENDING.alphas + gl.arange(0, CHANNELS, gl.SliceLayout(0, STORED))[None, :]
    # Opaque, or each strip's rows would be computed before the products, and spilled.
    row = opaque(gl.arange(0, _STRIP, gl.SliceLayout(1, STORED)))[:, None]
    pointers = address(out, (group.row + row,)) + channel
    for i in gl.static_range(len(values) // COUNT):
        slot, strip = staging.index(i % staging.shape[0]), ()
        for j in gl.static_range(COUNT):
            strip += (values[i * COUNT + j],)
        slot.permute((1, 0)).store(_strip(strip, ENDING).to(slot.dtype))
        gl.store(pointers, slot.load(STORED), (channel < weights.channels) & (row < group.rows - i * _STRIP))
        pointers += _STRIP * out.strides[0]
