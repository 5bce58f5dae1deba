"""e4m3 to float16 by bit operations, for NVIDIA's cards that have no conversion."""

from triton.language import constexpr

# With its fields moved to float16's places, a code reads 2^8 too small, subnormals included.
PRODUCT_FACTOR = constexpr(2.0**16)

# $2 holds four codes. A selector of 8 or more fills a byte with the top bit of one of them.
_SPREAD = """
    .reg .b32 low, high;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xB3A2;
    shl.b32 low, low, 7;
    shl.b32 high, high, 7;
"""

# This reads a NaN as a number.
WIDEN_FOUR_NUMBERS = constexpr(f"{{ {_SPREAD} and.b32 $0, low, 0xBF80BF80; and.b32 $1, high, 0xBF80BF80; }}")

# Adding 1 carries into a byte's top bit only for a NaN.
WIDEN_FOUR = constexpr(f"""{{
    {_SPREAD}
    .reg .b32 nans, low_nans, high_nans;
    and.b32 nans, $2, 0x7F7F7F7F;
    add.u32 nans, nans, 0x01010101;
    prmt.b32 low_nans, nans, 0, 0x9988;
    prmt.b32 high_nans, nans, 0, 0xBBAA;
    lop3.b32 $0, low, 0xBF80BF80, low_nans, 0xEA;
    lop3.b32 $1, high, 0xBF80BF80, high_nans, 0xEA;
}}""")
