"""The formats after V32 and V4: their bytes, their rounding, and how one is chosen."""

import math
import struct

import pytest
import torch

from dropin.parity import compare_exactly
from dropin.paths import taking
from dropin.problem import make_problem
from dropin.suites.flash_mla.formats import make_named_cache

from ..test_parity import assert_same_bits
from .format_cases import HEAD_DIMS, MIXED, decode, small
from .test_cache import _seeded_on_device, page_bytes  # noqa: F401 (a fixture)

each_format = pytest.mark.parametrize("kv_format", HEAD_DIMS)
FP4 = "V41_FP4_INTERLEAVED"


def keys_of(*tokens, head_dim=512):
    """One page. Each token gives some channels' values."""
    k = torch.zeros(1, len(tokens), 1, head_dim, dtype=torch.bfloat16)
    for row, channels in enumerate(tokens):
        for channel, value in channels.items():
            k[0, row, 0, channel] = value
    return k


EXAMPLE = {0: 3, 1: -1, 2: 0.3, 3: -0.01}
# The codes and scales of that token, and of one whose last channel is 6.
FP8_TOKENS = (b"\x7c\xf0\x62\xba" + bytes(508), b"\x78" + b"\x72" * 15, bytes(511) + b"\x7c", b"\x72" * 15 + b"\x79")
FP4_TOKENS = (b"\xc7\x81" + bytes(254), b"\x30" + b"\x01" * 31, bytes(255) + b"\x70", b"\x01" * 31 + b"\x38")


@pytest.mark.parametrize(("encoding", "parts"), [("V41", FP8_TOKENS), ("V41_FP4", FP4_TOKENS)], ids=["fp8", "fp4"])
@pytest.mark.parametrize(("arrangement", "order"), [("INTERLEAVED", (0, 1, 2, 3)), ("SPLIT", (0, 2, 1, 3))])
def test_v41_golden_bytes(mla, encoding, parts, arrangement, order):
    kv_format = f"{encoding}_{arrangement}"
    read_back = {2: 0.3125, 3: -1.25 / 128} if encoding == "V41" else {2: 0.25, 3: -0.0}
    for api in (mla, mla.reference):
        cache = api.quantize_k_cache(keys_of(EXAMPLE, {511: 6}), kv_format=kv_format)
        assert page_bytes(cache) == b"".join(parts[part] for part in order)
        compare_exactly("k", api.dequantize_k_cache(cache, kv_format=kv_format), keys_of(EXAMPLE | read_back, {511: 6}))


def test_v32_no_rope_golden_bytes(mla):
    expected = b"\x7c\xf0\x62\xba" + bytes(507) + b"\x7c" + struct.pack("<4f", 2**-7, 2**-13, 2**-13, 2**-6)
    for api in (mla, mla.reference):
        assert page_bytes(api.quantize_k_cache(keys_of(EXAMPLE | {511: 6}), kv_format="V32_NO_ROPE")) == expected


def test_nvfp4_golden_bytes(mla):
    k = keys_of(EXAMPLE | {16: 6, 64: 12, 512: 1, 513: -1000, 575: 2**-9}, head_dim=576)
    codes = b"\xc7\x81" + bytes(6) + b"\x07" + bytes(23) + b"\x07" + bytes(223)
    rope, scales = b"\x38\xfe" + bytes(61) + b"\x01", b"\x30\x40" + b"\x01" * 6 + b"\x38" + b"\x01" * 23
    expected = keys_of({0: 3, 1: -1, 2: 0.25, 3: -0.0, 16: 6, 64: 12, 512: 1, 513: -448, 575: 2**-9}, head_dim=576)
    for api in (mla, mla.reference):
        cache = api.quantize_k_cache(k, kv_format="NVFP4")
        assert page_bytes(cache) == codes + rope + scales
        compare_exactly("k", api.dequantize_k_cache(cache), expected)


def test_fp4_ties_go_to_the_even_code_and_large_values_saturate(mla):
    ties = dict(enumerate([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]))
    # A sixth of 6.375 ties between the scales 1 and 1.125, and of 7.125 between 1.125 and 1.25.
    k = keys_of(ties | {16: 6.375, 32: 7.125, 48: -1e4})
    expected = keys_of(dict(enumerate([6, 0, 1, 1, 2, 2, 4, 4])) | {16: 6, 32: 7.5, 48: -6 * 448})
    for api in (mla, mla.reference):
        compare_exactly("k", api.dequantize_k_cache(api.quantize_k_cache(k, kv_format=FP4), kv_format=FP4), expected)


@pytest.mark.slow
def test_fp4_of_every_largest_magnitude(mla):
    largest = torch.arange(0x3800, 0x4600, dtype=torch.int16).view(torch.bfloat16)[:, None]
    k = (largest * torch.linspace(-1, 1, 16)).bfloat16().view(-1, 1, 1, 512)
    compare_exactly("cache", *(api.quantize_k_cache(k, kv_format=FP4) for api in (mla, mla.reference)))


@each_format
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_a_value_that_is_not_finite_spoils_only_its_group(mla, kv_format):
    head_dim, group = HEAD_DIMS[kv_format], mla.cache.formats.FORMATS[kv_format].group
    k = keys_of(*({130: value} for value in (math.nan, math.inf, -math.inf)), head_dim=head_dim)
    expected = torch.zeros_like(k)
    expected[..., 128 : 128 + group] = expected[..., 575:] = math.nan
    k[..., 575:] = k[..., 130:131]
    cache = mla.quantize_k_cache(k, kv_format=kv_format)
    compare_exactly("cache", cache, mla.reference.quantize_k_cache(k, kv_format=kv_format))
    compare_exactly("k", mla.dequantize_k_cache(cache, kv_format=kv_format), expected)


@each_format
def test_append_writes_its_slots_and_no_other_byte(mla, kv_format):
    cache = make_named_cache(mla, kv_format, torch.rand(3, 5) < 0.5, "mixed", 1.0, 1)
    whole = cache.as_strided((cache.untyped_storage().nbytes(),), (1,), 0)
    expected = whole.clone()
    slots, k = torch.tensor([14, -1, 0, 15, 7]), torch.randn(5, 1, HEAD_DIMS[kv_format]).bfloat16()
    mla.append_k_cache(cache, k, slots, kv_format=kv_format)
    mla.reference.append_k_cache(expected.as_strided(cache.shape, cache.stride(), 1), k, slots, kv_format=kv_format)
    compare_exactly("storage", whole, expected)


def every_code_under_every_scale(mla, kv_format):
    """Token t has scale byte t. The second page has no NaN code."""
    cache = mla.allocate_k_cache(2, 256, HEAD_DIMS[kv_format], kv_format=kv_format)
    stored = mla.cache.formats.FORMATS[kv_format]
    codes, scales, _ = mla.cache.reference.fields(cache, stored)
    codes[:], scales[:] = torch.arange(codes.shape[2]) % 256, torch.arange(256)[:, None]
    if stored.code_bits == 8:
        codes[1].masked_fill_(codes[1] % 128 == 127, 0)
    return cache


@pytest.mark.gpu
@pytest.mark.parametrize("kv_format", ["V41_INTERLEAVED", "V41_FP4_SPLIT", "NVFP4"])
def test_decode_reads_every_code_under_every_scale(mla, path, kv_format):
    """A query with one key gives that key back, or NaN if the key is not finite."""
    cache = every_code_under_every_scale(mla, kv_format)
    keys = mla.reference.dequantize_k_cache(cache, kv_format=kv_format)
    compare_exactly("k", mla.dequantize_k_cache(cache, kv_format=kv_format), keys)
    keys = keys.flatten(0, 2)
    q, indices = keys.new_zeros(512, 1, 65, keys.shape[1]), torch.arange(512).int().view(-1, 1, 1)
    with taking(path):
        out, _ = mla.flash_mla_with_kvcache(
            q, cache, None, None, 512, *mla.get_mla_metadata(), indices=indices, kv_format=kv_format
        )
    expected = keys[:, :512].masked_fill(~keys.isfinite().all(1, keepdim=True), math.nan)
    torch.testing.assert_close(out[:, 0, 0], expected, rtol=0, atol=2.0**-126, equal_nan=True)


@pytest.mark.parametrize(
    ("formats", "options"),
    [
        (MIXED[0], {}),
        (MIXED[1], {"use_legacy": True}),
        ("V41_INTERLEAVED", {"kv_format": "V41"}),
        ("V41_SPLIT", {"kv_format": "V41", "use_legacy": True}),
        ("V41_INTERLEAVED", {"kv_format": "V41_INTERLEAVED", "use_legacy": True}),
        ("V32_NO_ROPE", {"kv_format": "V32_NO_ROPE", "use_legacy": True}),
        ("V32_NO_ROPE", {"tensors": True}),
        ("V41_SPLIT", {"kv_format": "V41_SPLIT", "tensors": True}),
        ("NVFP4", {}),
    ],
)
def test_decode_chooses_the_format_as_flashmla_does(mla, device, formats, options):
    case = decode(formats, 1, 1, 1, small(5), small(2) if "+" in formats else None, invalid=False)
    problem, options = make_problem("choice", case, mla, device), {"kv_format": None, **options}
    if options.pop("tensors", False):
        metadata = mla.get_mla_decoding_metadata(torch.ones(1, dtype=torch.int32), 1, 1)
        options["tile_scheduler_metadata"], options["num_splits"] = metadata
    for api in (mla, mla.reference):
        assert_same_bits(problem.call(api, **options), problem.call(api))


@pytest.mark.parametrize(("kv_format", "width"), [("V41_SPLIT", 528), (FP4, 288)])
def test_the_cache_functions_never_guess_a_format(mla, kv_format, width):
    cache, message = (
        mla.allocate_k_cache(1, 2, 512, kv_format=kv_format),
        f"^kv_format must say which of .*'s {width} bytes",
    )
    with pytest.raises(ValueError, match=message):
        mla.dequantize_k_cache(cache)
    with pytest.raises(ValueError, match=message):
        mla.append_k_cache(cache, keys_of({0: 1})[0], torch.zeros(1, dtype=torch.int32))
    assert not cache.any()


@pytest.mark.parametrize(
    ("formats", "options", "error", "message"),
    [
        ("V32_NO_ROPE+V41_FP4_SPLIT", {}, ValueError, r"extra_k_cache must have shape .* 528\], got .*288\]"),
        ("V41_FP4_SPLIT+V41_SPLIT", {}, ValueError, r"extra_k_cache must have shape .* 288\], got .*528\]"),
        ("V41_SPLIT", {"kv_format": "V4"}, ValueError, r"k_cache must have shape .* 584\], got .*528\]"),
        ("V41_SPLIT", {"kv_format": 528}, TypeError, "kv_format must be a string or None, got 528"),
    ],
)
def test_a_cache_that_is_not_of_its_format_is_refused(mla, device, formats, options, error, message):
    problem = make_problem("refusal", decode(formats, 1, 1, 1, small(5), small(2)), mla, device)
    with pytest.raises(error, match=f"^{message}"):
        problem.call(mla, **options)
