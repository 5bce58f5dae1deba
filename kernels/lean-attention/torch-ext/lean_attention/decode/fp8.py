"""PTX that widens the four FP8 codes of $2 into two pairs of 16-bit values, $0 and $1."""

import triton


@triton.constexpr_function
def by_instruction(kv_format: str) -> str:
    """To float16, from sm_89 on."""
    convert = f"cvt.rn.f16x2.{kv_format}x2"
    return f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert} $0, low; {convert} $1, high; }}"


@triton.constexpr_function
def by_bits(kv_format: str, to_bfloat16: bool = False, rescales: bool = False) -> str:
    """The fields move to a wider type's places. Unless it `rescales`, e4m3 is then off by the difference in bias."""
    if kv_format == "e5m2":
        return "{ .reg .b32 codes; mov.b32 codes, $2; prmt.b32 $0, codes, 0, 0x1404; prmt.b32 $1, codes, 0, 0x3424; }"
    kind, shift, factor = ("bf16x2", 4, "0x7B807B80") if to_bfloat16 else ("f16x2", 7, "0x5C005C00")
    fields = (0x8000 | 0x7F << shift) * 0x10001
    # Adding 1 carries into the top bit only for a NaN. A selector of 8 or more fills a byte with such a bit.
    ptx = [".reg .b32 codes, nans, pair, nan, factor, zero; mov.b32 codes, $2"]
    ptx += [f"and.b32 nans, codes, 0x7F7F7F7F; add.u32 nans, nans, 0x01010101; mov.b32 factor, {factor}"]
    for result, extend, fill in (("$0", "0x9180", "0x9988"), ("$1", "0xB3A2", "0xBBAA")):
        ptx += [f"prmt.b32 pair, codes, 0, {extend}; shl.b32 pair, pair, {shift}; prmt.b32 nan, nans, 0, {fill}"]
        ptx += [f"lop3.b32 {result}, pair, {fields:#x}, nan, 0xEA"]
        ptx += [f"mov.b32 zero, 0x80008000; fma.rn.{kind} {result}, {result}, factor, zero"] * rescales
    return "{ " + "; ".join(ptx) + "; }"
