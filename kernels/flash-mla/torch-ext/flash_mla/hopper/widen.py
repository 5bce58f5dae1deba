"""Widening a slot's FP8 keys to bf16, in place.

The loader leaves the codes in the first four panels and the scales in the fifth. Panels are filled
from the last to the first, so nothing is overwritten before it has been read.

This is PTX because each warp keeps to its own eight rows and needs no barrier, where Gluon would
put one between every load and store of the same buffer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from .pipeline import PANEL_BYTES, V32
from .ptx import pinned, run

SCALES_PANEL = constexpr(4)


def _read_codes(panel: int) -> str:
    words = ", ".join(f"codes{panel}_{i}" for i in range(4))
    return (
        f".reg .b32 {words}; xor.b32 at, $2, {64 * (panel % 2)};"
        f"ld.shared.v4.b32 {{{words}}}, [at + {panel // 2 * PANEL_BYTES.value}];"
    )


def _select_scale(panel: int, is_v32: bool) -> str:
    if is_v32:
        return f"mov.b32 scale, scales{panel // 2};"
    # e8m0 is bf16's exponent field. The top bit of the fraction makes 0 mean 2**-127, and 255 NaN.
    return (
        f"prmt.b32 scale, scales{panel // 4}, 0, {0x4040 + 0x101 * (panel % 4)}; shl.b32 scale, scale, 7;"
        "setp.eq.u32 edge, scale, 0; setp.eq.or.u32 edge, scale, 0x7F807F80, edge;"
        "@edge or.b32 scale, scale, 0x00400040;"
    )


def _write_keys(panel: int, half: int, is_v32: bool) -> str:
    """Eight codes times their scale: in float32 for V32, and for MODEL1's powers of two in bf16."""
    lines = []
    for pair in range(4):
        lines.append(
            f"mov.b32 {{pair0, pair1}}, codes{panel}_{2 * half + pair // 2};"
            f"cvt.rn.f16x2.e4m3x2 halves, pair{pair % 2}; mov.b32 {{low, high}}, halves;"
            "cvt.f32.f16 x, low; cvt.f32.f16 y, high;"
        )
        if is_v32:
            lines.append(f"mul.f32 x, x, scale; mul.f32 y, y, scale; cvt.rn.bf16x2.f32 keys{pair}, y, x;")
        else:
            lines.append(f"cvt.rn.bf16x2.f32 keys{pair}, y, x; mul.rn.bf16x2 keys{pair}, keys{pair}, scale;")
    store = f"st.shared.v4.b32 [at + {panel * PANEL_BYTES.value}], {{keys0, keys1, keys2, keys3}};"
    return "\n".join([*lines, f"xor.b32 at, $3, {16 * half};", store])


def _widening(is_v32: bool) -> constexpr:
    """$1 is the address of the row's chunk 0, $2 of the thread's first codes, $3 of its first keys."""
    top = 7 if is_v32 else 6  # MODEL1 stores its last panel as bf16
    scales = "v4.b32 {scales0, scales1, scales2, scales3}" if is_v32 else "v2.b32 {scales0, scales1}"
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
        lines += [_select_scale(panel, is_v32), _write_keys(panel, 0, is_v32), _write_keys(panel, 1, is_v32)]
    return constexpr("{\n" + "\n".join(lines) + "\n}")


_WIDEN_V32, _WIDEN_MODEL1 = _widening(is_v32=True), _widening(is_v32=False)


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
    run(_WIDEN_V32 if FORMAT == V32 else _WIDEN_MODEL1, "=r,r,r,r", (row, codes, row ^ 2 * quarter))
