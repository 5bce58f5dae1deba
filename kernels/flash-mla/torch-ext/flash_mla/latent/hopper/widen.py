"""Widening a slot's FP8 keys to bf16, in place.

The loader leaves the codes in the first four panels and the scales in the fifth. Panels are filled
from the last to the first, so nothing is overwritten before it has been read.

This is PTX because each warp keeps to its own eight rows and needs no barrier, where Gluon would
put one between every load and store of the same buffer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import pinned, run
from ...cache.formats import MODEL1, V32, Format
from .memory import PANEL_BYTES

SCALES_PANEL = constexpr(4)


def _read_codes(panel: int) -> str:
    words = ", ".join(f"codes{panel}_{i}" for i in range(4))
    return (
        f".reg .b32 {words}; xor.b32 at, $2, {64 * (panel % 2)};"
        f"ld.shared.v4.b32 {{{words}}}, [at + {panel // 2 * PANEL_BYTES.value}];"
    )


def _select_scale(panel: int, key_format: Format) -> str:
    group = 64 * panel // key_format.group
    if not key_format.scales_apart:
        return f"mov.b32 scale, scales{group};"
    # e8m0 is bf16's exponent field. The top bit of the fraction makes 0 mean 2**-127, and 255 NaN.
    return (
        f"prmt.b32 scale, scales{group // 4}, 0, {0x4040 + 0x101 * (group % 4)}; shl.b32 scale, scale, 7;"
        "setp.eq.u32 edge, scale, 0; setp.eq.or.u32 edge, scale, 0x7F807F80, edge;"
        "@edge or.b32 scale, scale, 0x00400040;"
    )


def _write_keys(panel: int, half: int, key_format: Format) -> str:
    """Eight codes times their scale: in float32, or for e8m0's powers of two in bf16."""
    lines = []
    for pair in range(4):
        lines.append(
            f"mov.b32 {{pair0, pair1}}, codes{panel}_{2 * half + pair // 2};"
            f"cvt.rn.f16x2.e4m3x2 halves, pair{pair % 2}; mov.b32 {{low, high}}, halves;"
            "cvt.f32.f16 x, low; cvt.f32.f16 y, high;"
        )
        if not key_format.scales_apart:
            lines.append(f"mul.f32 x, x, scale; mul.f32 y, y, scale; cvt.rn.bf16x2.f32 keys{pair}, y, x;")
        else:
            lines.append(f"cvt.rn.bf16x2.f32 keys{pair}, y, x; mul.rn.bf16x2 keys{pair}, keys{pair}, scale;")
    store = f"st.shared.v4.b32 [at + {panel * PANEL_BYTES.value}], {{keys0, keys1, keys2, keys3}};"
    return "\n".join([*lines, f"xor.b32 at, $3, {16 * half};", store])


def _widening(key_format: Format) -> constexpr:
    """$1 is the address of the row's chunk 0, $2 of the thread's first codes, $3 of its first keys."""
    top = key_format.codes // 64 - 1  # a panel beyond that is stored as bf16
    words = key_format.scale_bytes // 4
    scales = f"v{words}.b32 {{{', '.join(f'scales{i}' for i in range(words))}}}"
    lines = [
        ".reg .b32 at, scale, halves, x, y, scales<4>, keys<4>; .reg .b16 pair<2>, low, high; .reg .pred edge;",
        _read_codes(top),
        f"ld.shared.{scales}, [$1 + {SCALES_PANEL.value * PANEL_BYTES.value}];",
    ]
    for panel in range(top, -1, -1):
        # Loads run a panel ahead, to hide their wait behind the tensor cores' own reads.
        if panel > 0:
            lines.append(_read_codes(panel - 1))
        if panel in (SCALES_PANEL.value, 1):
            lines.append("bar.warp.sync -1;")  # the row's other threads have read what comes to be overwritten
        lines += [_select_scale(panel, key_format), *(_write_keys(panel, half, key_format) for half in (0, 1))]
    return constexpr("{\n" + "\n".join(lines) + "\n}")


_WIDEN_V32, _WIDEN_MODEL1 = _widening(V32), _widening(MODEL1)


@gluon.jit
def widening_offsets() -> tensor:
    """Where in a slot each thread's first codes lie. It has one row and a quarter of each panel.

    Eight neighbouring lanes take eight rows, which the swizzle spreads over all banks.
    """
    thread = gl.arange(0, 256, gl.BlockedLayout([1], [32], [8], [0]))
    row, quarter = thread // 32 * 8 + thread % 8, thread // 8 % 4
    return pinned(row * 128 + (row % 8 ^ quarter) * 16)


@gluon.jit
def widen(slot: tensor, offsets: tensor, FORMAT: constexpr) -> None:
    codes = slot + offsets
    quarter = (offsets ^ offsets >> 3) & 0x70  # in bytes of codes
    row = codes ^ quarter
    run(_WIDEN_MODEL1 if FORMAT.scales_apart else _WIDEN_V32, "=r,r,r,r", (row, codes, row ^ 2 * quarter))
