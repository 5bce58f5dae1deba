"""Widening a slot's FP8 or FP4 keys to bf16, in place; or to float16, which is quicker, if they have no scales.

The loader leaves the codes in the first four or two panels and the scales in the fifth. Panels are
filled from the last to the first, so nothing is overwritten before it has been read.

This is PTX because each warp keeps to its own eight rows and needs no barrier, where Gluon would
put one between every load and store of the same buffer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import pinned, run
from ...cache.formats import BARE_FORMATS, FORMATS, Format
from ..persistent.sources import Rows, byte_of
from .barriers import Gate
from .gather import row_of
from .memory import PANEL_BYTES

SCALES_PANEL = constexpr(4)

_SCALES = SCALES_PANEL.value * PANEL_BYTES.value
_REGISTERS = ".reg .b32 at, scale, halves, x, y, scales<4>, keys<4>; .reg .b16 pair<2>, low, high; .reg .pred edge;"
_KEYS = "{keys0, keys1, keys2, keys3}"


def _read_scales(key_format: Format) -> str:
    """Float32 scales fill `scales0` to `scales3`. Of those of one byte, each panel's goes into the first two."""
    every = "{scales0, scales1, scales2, scales3}"
    if key_format.scale_type == "float32":
        return f"ld.shared.v4.b32 {every}, [$1 + {_SCALES}];"
    if key_format.group == 64:
        return f"ld.shared.v2.b32 {{scales0, scales1}}, [$1 + {_SCALES}];"
    if key_format.group == 32:
        return (
            f"ld.shared.v4.b32 {every}, [$1 + {_SCALES}];"
            "xor.b32 x, $1, $2; shr.u32 x, x, 5; mad.lo.u32 x, x, 0x1111, 0x6420;"
            "prmt.b32 scales0, scales0, scales1, x; prmt.b32 scales1, scales2, scales3, x;"
        )
    if key_format.scales_transposed:
        return f"ld.shared.v2.b32 {{scales0, scales1}}, [$2 + {_SCALES}];"
    lines = ["xor.b32 x, $1, $2; shr.u32 x, x, 3; mad.lo.u32 x, x, 0x11, 0x40;"]
    for half in (0, 1):
        lines.append(
            f"xor.b32 at, $1, {16 * half}; ld.shared.v4.b32 {_KEYS}, [at + {_SCALES}];"
            "prmt.b32 keys0, keys0, keys1, x; prmt.b32 keys2, keys2, keys3, x;"
            f"prmt.b32 scales{half}, keys0, keys2, 0x5410;"
        )
    return "\n".join(lines)


def _read_codes(panel: int, key_format: Format) -> str:
    count, place = key_format.code_bits // 2, panel * 8 * key_format.code_bits
    words = ", ".join(f"codes{panel}_{i}" for i in range(count))
    return (
        f".reg .b32 {words}; xor.b32 at, $2, {place % 128};"
        f"ld.shared.v{count}.b32 {{{words}}}, [at + {place // 128 * PANEL_BYTES.value}];"
    )


def _halves(word: str, half: int, result: str) -> str:
    """Half of a word's codes, as float16."""
    return f"mov.b32 {{pair0, pair1}}, {word}; cvt.rn.f16x2.e4m3x2 {result}, pair{half};"


def _e4m3_pair(word: str, half: int) -> str:
    """Likewise, as float32 in `x` and `y`."""
    return _halves(word, half, "halves") + "mov.b32 {low, high}, halves; cvt.f32.f16 x, low; cvt.f32.f16 y, high;"


def _select_scale(panel: int, key_format: Format) -> str:
    """As float32, or twice as bf16."""
    if key_format.scale_type == "float32":
        return f"mov.b32 scale, scales{64 * panel // key_format.group};"
    if key_format.scale_type == "bfloat16":
        return f"prmt.b32 scale, scales{64 * panel // key_format.group}, 0, 0x3232;"
    if key_format.scale_type == "e4m3":
        own = "xy"[panel % 2]
        return _e4m3_pair(f"scales{panel // 4}", panel // 2 % 2) + f"cvt.rn.bf16x2.f32 scale, {own}, {own};"
    # e8m0 is bf16's exponent field. The top bit of the fraction makes 0 mean 2**-127, and 255 NaN.
    return (
        f"prmt.b32 scale, scales{panel // 4}, 0, {0x4040 + 0x101 * (panel % 4)}; shl.b32 scale, scale, 7;"
        "setp.eq.u32 edge, scale, 0; setp.eq.or.u32 edge, scale, 0x7F807F80, edge;"
        "@edge or.b32 scale, scale, 0x00400040;"
    )


def _scaled_pair(panel: int, half: int, pair: int, key_format: Format) -> str:
    """Two codes times their scale: in float32 if that is, and otherwise exactly in bf16."""
    keys = f"keys{pair}"
    if not key_format.scale_type:
        return _halves(f"codes{panel}_{2 * half + pair // 2}", pair % 2, keys)
    if key_format.code_bits == 4:
        # Each code goes to the top of a byte, whose sign fills the byte above. Moved on to the foot of bf16's
        # exponent, it reads 2**126 too small, the subnormal included.
        return (
            f"shl.b32 x, codes{panel}_{half}, 4; prmt.b32 y, x, codes{panel}_{half}, {0xC480 + 0x1111 * pair};"
            "shl.b32 y, y, 2; and.b32 y, y, 0x81C081C0; mov.b32 x, 0x7E807E80;"
            f"mul.rn.bf16x2 y, y, x; mul.rn.bf16x2 {keys}, y, scale;"
        )
    codes = _e4m3_pair(f"codes{panel}_{2 * half + pair // 2}", pair % 2)
    if key_format.scale_type == "float32":
        return f"{codes} mul.f32 x, x, scale; mul.f32 y, y, scale; cvt.rn.bf16x2.f32 {keys}, y, x;"
    return f"{codes} cvt.rn.bf16x2.f32 {keys}, y, x; mul.rn.bf16x2 {keys}, {keys}, scale;"


def _widening(key_format: Format) -> str:
    """$1 is the address of the row's chunk 0, $2 of the thread's first codes, $3 of its first keys."""
    top = key_format.codes // 64 - 1  # a panel beyond that is stored as bf16
    lines = [_REGISTERS, _read_codes(top, key_format), _read_scales(key_format) if key_format.scale_type else ""]
    if key_format.scale_type == "float32":
        # Scales that bf16 holds, as it does DeepSeek's powers of two, give the same keys in fewer instructions.
        lines += [
            "or.b32 x, scales0, scales1; or.b32 y, scales2, scales3; or.b32 x, x, y; and.b32 x, x, 0xFFFF;",
            "setp.ne.u32 edge, x, 0; vote.sync.any.pred edge, edge, -1; @edge bra.uni WIDE;",
            _panels(top, key_format._replace(scale_type="bfloat16")),
            "bra.uni DONE; WIDE:",
        ]
    return "{\n" + "\n".join([*lines, _panels(top, key_format), "DONE:"]) + "\n}"


def _panels(top: int, key_format: Format) -> str:
    lines = []
    for panel in range(top, -1, -1):
        # Loads run a panel ahead, to hide their wait behind the tensor cores' own reads.
        if panel > 0:
            lines.append(_read_codes(panel - 1, key_format))
        if panel in (SCALES_PANEL.value, 1):
            lines.append("bar.warp.sync -1;")  # the row's other threads have read what comes to be overwritten
        if key_format.scale_type:
            lines.append(_select_scale(panel, key_format))
        for half in (0, 1):
            lines += [_scaled_pair(panel, half, pair, key_format) for pair in range(4)]
            lines.append(f"xor.b32 at, $3, {16 * half}; st.shared.v4.b32 [at + {panel * PANEL_BYTES.value}], {_KEYS};")
    return "{\n" + "\n".join(lines) + "\n}"


# A constexpr, so that the text counts in the key of Triton's cache.
_WIDENINGS = constexpr({each.name: _widening(each) for each in (*FORMATS.values(), *BARE_FORMATS.values())})


@gluon.constexpr_function
def _widening_of(name: str) -> str:
    return _WIDENINGS.value[name]


@gluon.jit
def widening_offsets() -> tensor:
    """Where in a slot each thread's first FP8 codes lie. It has one row and a quarter of each panel.

    Eight neighbouring lanes take eight rows, which the swizzle spreads over all banks.
    """
    thread = gl.arange(0, 256, gl.BlockedLayout([1], [32], [8], [0]))
    row, quarter = thread // 32 * 8 + thread % 8, thread // 8 % 4
    return pinned(row * 128 + (row % 8 ^ quarter) * 16)


@gluon.jit
def widen(slot: tensor, offsets: tensor, FORMAT: constexpr) -> None:
    codes = slot + offsets
    quarter = (offsets ^ offsets >> 3) & 0x70  # in bytes of FP8 codes
    row = codes ^ quarter
    if FORMAT.code_bits == 4:
        codes = row ^ quarter >> 1
    run(_widening_of(FORMAT.name), "=r,r,r,r", (row, codes, row ^ 2 * quarter))


def _rope_widening(to_float16: bool) -> str:
    """$1 is the address of a thread's 32 codes, $2 its row's offset, $3 the address of its first keys."""
    lines = [
        f"{_REGISTERS} .reg .b32 codes<8>; .reg .pred valid, open; setp.ne.s32 valid, $2, -1;",
        *(f"mov.b32 codes{i}, 0;" for i in range(8)),
        "@valid ld.global.v4.b32 {codes0, codes1, codes2, codes3}, [$1];",
        "@valid ld.global.v4.b32 {codes4, codes5, codes6, codes7}, [$1 + 16];",
        "AGAIN: mbarrier.try_wait.parity.shared.b64 open, [$4], $5; @!open bra.uni AGAIN;",
    ]
    for chunk in range(4):
        for pair in range(4):
            codes, keys = (f"codes{2 * chunk + pair // 2}", pair % 2), f"keys{pair}"
            lines.append(
                _halves(*codes, keys) if to_float16 else f"{_e4m3_pair(*codes)} cvt.rn.bf16x2.f32 {keys}, y, x;"
            )
        lines.append(f"xor.b32 at, $3, {16 * chunk}; st.shared.v4.b32 [at], {_KEYS};")
    return "{\n" + "\n".join(lines) + "\n}"


_ROPE_TO_BF16, _ROPE_TO_FLOAT16 = constexpr(_rope_widening(False)), constexpr(_rope_widening(True))


@gluon.jit
def widen_rope(thread: tensor, rows: Rows, buffer: tensor, gate: Gate, FORMAT: constexpr) -> None:
    """By the loader: read each row's 64 e4m3 RoPE channels, and once the gate opens fill a panel."""
    row, half = row_of(thread), thread & 16
    to = buffer + row * 128 + (row % 8 * 16 ^ 4 * half)
    PTX: constexpr = _ROPE_TO_BF16 if FORMAT.scale_bytes > 0 else _ROPE_TO_FLOAT16
    run(PTX, "=r,l,r,r,r,r", (byte_of(rows, FORMAT.rope_start + 2 * half), rows.offset, to, gate.barrier, gate.phase))
