"""The cache's bytes, worked out by hand, and what its functions refuse."""

import struct

import pytest
import torch

from dropin.suites.indexer.cache import Gather, Write

FP8 = torch.float8_e4m3fn


def written(indexer, keys, scale_format):
    """The codes and scales of keys that fill one page."""
    count, slots = len(keys), torch.arange(len(keys), device=keys.device)
    cache = torch.zeros(1, count * 132, dtype=torch.uint8, device=keys.device)
    if scale_format is None:
        indexer.fused_store_index_k_cache(keys, cache, slots, count)
    else:
        indexer.indexer_k_quant_and_cache(keys, cache, slots, 128, scale_format)
    return cache[0, : 128 * count].view(count, 128), cache[0, 128 * count :].view(torch.float32)


def test_a_keys_codes_and_scale_lie_apart(indexer, device):
    cache = torch.full((2, 3, 1, 132), 0xAA, dtype=torch.uint8, device=device)
    key = torch.tensor([[896.0, -2.0, 34.0, 38.0] + [0.0] * 124], dtype=torch.bfloat16, device=device)
    padded = key.repeat(2, 1)
    indexer.indexer_k_quant_and_cache(padded, cache, torch.tensor([4], device=device), 128, "float32")
    expected = bytearray([0xAA] * 2 * 396)
    # 17 and 19 lie halfway between codes, and go to the even ones: 16 and 20.
    expected[396 + 128 : 396 + 256] = bytes([0x7E, 0xB8, 0x58, 0x5A] + [0] * 124)
    expected[396 + 384 + 4 : 396 + 384 + 8] = struct.pack("<f", 2.0)
    assert cache.flatten().tolist() == list(expected)


def test_scales_have_a_floor_and_may_round_up(indexer, device):
    keys = torch.tensor([0.0, 1e-5, 448.0, 450.0, 3.0], device=device)[:, None].repeat(1, 128)
    assert written(indexer, keys, "ue8m0")[1].tolist() == [2.0**-22, 2.0**-22, 1.0, 2.0, 2.0**-7]
    exact = (torch.tensor([1e-4, 1e-4, 448.0, 450.0, 3.0]).double() / 448).float()
    for scale_format in ("float32", None):
        assert written(indexer, keys, scale_format)[1].tolist() == exact.tolist()


def test_every_bfloat16_in_range_rounds_as_torch_does(indexer, device):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    values = values[(values.abs() <= 448) & ((values.abs() > 2**-14) | (values == 0))]
    keys = torch.nn.functional.pad(values, (0, -len(values) % 127)).view(-1, 127)
    keys = torch.nn.functional.pad(keys, (0, 1), value=448)
    assert torch.equal(written(indexer, keys, "float32")[0], keys.to(FP8).view(torch.uint8))


def test_each_writer_rounds_as_its_own_upstream(indexer, device):
    keys = torch.randn(256, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    scales = (keys.abs().amax(1, keepdim=True).double() / 448).float()
    divided, multiplied = (x.to(FP8).view(torch.uint8) for x in (keys / scales, keys * (1 / scales)))
    assert not torch.equal(divided, multiplied)
    assert torch.equal(written(indexer, keys.to(device), "float32")[0].cpu(), divided)
    assert torch.equal(written(indexer, keys.to(device), None)[0].cpu(), multiplied)


def test_the_gather_returns_what_was_written(indexer, device):
    with torch.device(device):
        keys, cache = torch.randn(7, 128).bfloat16(), torch.zeros(4, 3, 132, dtype=torch.uint8)
        slots, table = torch.tensor([9, 10, 11, 0, 1, 3, 4]), torch.tensor([[3, 0], [1, 2]]).int()
        codes, scales, bounds = torch.empty(7, 128, dtype=FP8), torch.empty(7), torch.tensor([0, 5, 7]).int()
    indexer.indexer_k_quant_and_cache(keys, cache, slots, 128, "ue8m0")
    indexer.cp_gather_indexer_k_quant_cache(cache, codes, scales, table, bounds)
    torch.testing.assert_close(codes.float() * scales[:, None], keys.float(), rtol=2**-4, atol=2**-15)


@pytest.mark.parametrize("bounds", [(9, 2, 7, 1), (-(2**31), 4, 4, 2**31 - 1), (-3, -1, 100, 50)])
def test_wild_bounds_write_only_the_destination(indexer, draw, device, bounds):
    arguments = draw(Gather((5, 0, 3), 4)).arguments
    codes, scales = (torch.full((24, size), 0xAA, dtype=torch.uint8, device=device) for size in (128, 4))
    wild = {"dst_k": codes[8:16], "dst_scale": scales[8:16], "cu_seq_lens": torch.tensor(bounds, device=device).int()}
    indexer.cp_gather_indexer_k_quant_cache(**arguments | wild)
    assert all((part == 0xAA).all() for whole in (codes, scales) for part in (whole[:8], whole[16:]))


@pytest.mark.parametrize(
    ("case", "change", "error", "message"),
    [
        (Write(3), {"quant_block_size": 64}, NotImplementedError, "quant_block_size .* got 64"),
        (Write(3), {"quant_block_size": "128"}, TypeError, "quant_block_size .* got '128'"),
        (Write(3), {"kv_cache_dtype": "mxfp8"}, NotImplementedError, "kv_cache_dtype .* got 'mxfp8'"),
        (Write(3), {"kv_cache_dtype": None}, TypeError, "kv_cache_dtype .* got None"),
        (Write(3), {"kv_cache": None}, TypeError, "kv_cache .* got NoneType"),
        (Write(3, None), {"page_size": 32}, ValueError, "page_size .* 64, got 32"),
        (Gather((3,)), {"dst_scale": None}, TypeError, "dst_scale .* got NoneType"),
    ],
)
def test_a_bad_option_is_refused(indexer, draw, case, change, error, message):
    problem = draw(case)
    with pytest.raises(error, match=message):
        getattr(indexer, problem.function)(**problem.arguments | change)
