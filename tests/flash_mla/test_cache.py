"""The FP8 caches. Stored caches outlive the code, so their bytes are pinned here."""

import math
import struct

import pytest
import torch

from dropin.parity import bits, compare_exactly
from dropin.suites.flash_mla.inputs import make_cache

each_layout = pytest.mark.parametrize("head_dim", [576, 512])


@pytest.fixture(autouse=True)
def _seeded_on_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


def page_bytes(cache):
    return bytes(cache.flatten().tolist())


def golden_keys(head_dim):
    """One page of two tokens, with a few channels set."""
    k = torch.zeros(1, 2, 1, head_dim, dtype=torch.bfloat16)
    first, second = k[0, :, 0]
    first[:3] = torch.tensor([448.0, -1.0, 17.0])  # scale 1; 17 ties between 16 and 18
    first[128] = 450.0  # just past 448, so scale 2
    first[-64], first[-1] = 1.0, -2.0
    second[-65] = -0.375  # scale 2^-10
    second[-2] = 0.5
    return k


def test_v32_golden_bytes(mla):
    floor = 2.0**-13
    first = b"\x7e\xb8\x58" + bytes(125) + b"\x76" + bytes(383) + struct.pack("<4f", 1, 2, floor, floor)
    first += b"\x80\x3f" + bytes(124) + b"\x00\xc0"
    second = bytes(511) + b"\xfc" + struct.pack("<4f", floor, floor, floor, 2.0**-10)
    second += bytes(124) + b"\x00\x3f" + bytes(2)
    for api in (mla, mla.reference):
        assert page_bytes(api.quantize_k_cache(golden_keys(576))) == first + second


def test_model1_golden_bytes(mla):
    first = b"\x7e\xb8\x58" + bytes(125) + b"\x76" + bytes(319) + b"\x80\x3f" + bytes(124) + b"\x00\xc0"
    second = bytes(447) + b"\xfc" + bytes(124) + b"\x00\x3f" + bytes(2)
    scales = bytes([127, 114, 128, 114, 114, 114, 114, 0] + [114] * 6 + [117, 0])
    for api in (mla, mla.reference):
        assert page_bytes(api.quantize_k_cache(golden_keys(512))) == first + second + scales


@each_layout
def test_golden_keys_read_back(mla, head_dim):
    expected = golden_keys(head_dim)
    expected[0, 0, 0, 2], expected[0, 0, 0, 128] = 16.0, 448.0
    for api in (mla, mla.reference):
        compare_exactly("k", api.dequantize_k_cache(api.quantize_k_cache(golden_keys(head_dim))), expected)


@pytest.mark.slow
def test_scale_follows_the_formula_for_every_largest_magnitude(mla):
    with torch.device("cpu"):
        magnitudes = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
        expected = [2.0 ** math.ceil(math.log2(max(magnitude / 448, 1e-4))) for magnitude in magnitudes.tolist()]
    k = torch.zeros(len(magnitudes) // 4, 1, 1, 576, dtype=torch.bfloat16)
    k[:, 0, 0, 5:512:128] = -magnitudes.view(-1, 4).to(k.device)
    cache = mla.quantize_k_cache(k)
    assert cache[..., 512:528].contiguous().view(torch.float32).flatten().tolist() == expected
    compare_exactly("cache", cache, mla.reference.quantize_k_cache(k))


def test_every_value_rounds_as_torch_rounds_it(mla):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    values = values[values.abs() <= 448]
    values = torch.nn.functional.pad(values, (0, -len(values) % (7 * 63))).view(-1, 7, 63)
    groups = torch.nn.functional.pad(values, (0, 1), value=448.0).flatten(1)  # so that every scale is 1
    cache = mla.quantize_k_cache(torch.nn.functional.pad(groups, (0, 64))[:, None, None])
    compare_exactly("codes", cache[:, 0, 0, :448], bits(groups.to(torch.float8_e4m3fn)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_every_code_under_every_e8m0_scale(mla):
    cache = mla.allocate_k_cache(256, 1, 512)
    cache[:, 0, 0, :256] = torch.arange(256).byte()
    cache[:, 0, 0, 576:583] = torch.arange(256).byte()[:, None]
    compare_exactly("k", mla.dequantize_k_cache(cache), mla.reference.dequantize_k_cache(cache))


@each_layout
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_group(mla, head_dim, value):
    k = torch.ones(1, 1, 1, head_dim, dtype=torch.bfloat16)
    k[..., 130] = value
    expected = torch.ones_like(k)
    expected[..., 128 : 256 if head_dim == 576 else 192] = math.nan
    compare_exactly("k", mla.dequantize_k_cache(mla.quantize_k_cache(k)), expected)


@each_layout
@pytest.mark.parametrize("page_size", [1, 53, 64])
def test_new_caches_are_zero_and_aligned(mla, head_dim, page_size):
    cache = mla.allocate_k_cache(3, page_size, head_dim)
    assert (cache.shape, cache.dtype) == ((3, page_size, 1, 656 if head_dim == 576 else 584), torch.uint8)
    assert cache.stride(0) % (656 if head_dim == 576 else 576) == 0
    keys = mla.dequantize_k_cache(cache)
    assert not keys.any()
    assert mla.quantize_k_cache(keys).stride() == cache.stride()


@each_layout
@pytest.mark.parametrize(
    ("slot_dtype", "cache_dtype", "misalignment"),
    [(torch.int32, torch.uint8, 0), (torch.int64, torch.float8_e4m3fn, 0), (torch.int64, torch.int8, 1)],
)
def test_append_writes_its_slots_and_no_other_byte(mla, head_dim, slot_dtype, cache_dtype, misalignment):
    cache = make_cache(torch.rand(4, 53) < 0.5, head_dim, "mixed", 1.0, False, misalignment)
    whole = cache.as_strided((cache.untyped_storage().nbytes(),), (1,), 0)
    expected_whole = whole.clone()
    expected = expected_whole.as_strided(cache.shape, cache.stride(), cache.storage_offset())
    limits = torch.iinfo(slot_dtype)
    outside = [-1, -53, 212, limits.min, limits.max, limits.max // 2 + 1]
    slots = torch.cat([torch.tensor([0, 211, *outside]), 1 + torch.randperm(210)[:70]]).to(slot_dtype)
    k = torch.randn(len(slots), 2, head_dim).bfloat16()[:, 1:]

    assert mla.append_k_cache(cache.view(cache_dtype), k, slots) is None

    mla.reference.append_k_cache(expected, k, slots)
    compare_exactly("storage", whole, expected_whole)


@pytest.mark.gpu
@each_layout
def test_append_reaches_past_4_gib(mla, head_dim):
    cache = mla.allocate_k_cache(120_000, 64, head_dim)
    k = torch.randn(1, 64, 1, head_dim).bfloat16()
    mla.append_k_cache(cache, k[0], torch.arange(119_999 * 64, 120_000 * 64, dtype=torch.int32))
    compare_exactly("last block", cache[-1:], mla.reference.quantize_k_cache(k))
    assert cache[:-1].amax().item() == 0


@each_layout
def test_empty_inputs(mla, head_dim):
    k = torch.zeros(0, 4, 1, head_dim, dtype=torch.bfloat16)
    nothing = mla.quantize_k_cache(k)
    assert mla.dequantize_k_cache(nothing).shape == k.shape
    cache = mla.allocate_k_cache(1, 4, head_dim)
    mla.append_k_cache(cache, k[:, 0], torch.zeros(0, dtype=torch.int32))
    mla.append_k_cache(nothing, k.new_ones(1, 1, head_dim), torch.zeros(1, dtype=torch.int32))
    assert not cache.any()
