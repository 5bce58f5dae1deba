"""The fused metadata: one launch, the bits of the unfused forms, and `out`."""

import pytest
import torch

from dropin.parity import compare_exactly
from dropin.paths import watching_launches
from dropin.suites.sconv.cases import METADATA, DecodeMetadata, ExtendMetadata

# Around the ends of the kernels' blocks, and past SGLang's limit.
BATCHES = [0, 1, 2, 3, 17, 64, 160, 257, 1023, 1024, 1025, 2049]


def in_one_launch(function, arguments):
    launches = []
    with watching_launches(launches.append):
        results = function(**arguments)
    assert len(launches) == 1
    return results


def test_typed_dicts_name_the_keys(sconv):
    assert sconv.SconvDecodeMetadata.__required_keys__ == set(METADATA[2:])
    assert sconv.SconvExtendMetadata.__required_keys__ == set(METADATA[2:])
    assert sconv.SconvMetadataOut.__required_keys__ == set(METADATA)


def assert_same_meta(meta, expected):
    assert type(meta) is dict and list(meta) == list(expected) == list(METADATA[2:])
    for key, tensor in meta.items():
        compare_exactly(key, tensor, expected[key])


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("batch", BATCHES)
def test_decode_equals_unfused(sconv, draw, device, batch, index_dtype):
    arguments = draw(DecodeMetadata(batch, index_dtype=index_dtype)).arguments
    starts, has_history, meta = in_one_launch(sconv.fused_decode_sconv_metadata, arguments)

    compare_exactly("query_start_loc", starts, torch.arange(batch + 1, dtype=torch.int32, device=device))
    compare_exactly("has_initial_state", has_history, torch.ones(batch, dtype=torch.bool, device=device))
    assert_same_meta(meta, sconv.precompute_helion_decode_metadata(W=4, has_initial_state=has_history, **arguments))


@pytest.mark.parametrize(("batch", "mode"), [(0, 0), (1, 0), (17, 1), (512, 2), (513, 1), (2049, 2), (2049, 3)])
def test_extend_equals_unfused(sconv, draw, batch, mode):
    lengths = [2 if mode == 3 else (b + 1) ** 2 % 3 for b in range(batch)]
    arguments = draw(ExtendMetadata(lengths, mode, surplus=4)).arguments
    starts, has_history, meta = in_one_launch(sconv.fused_extend_sconv_metadata, arguments)

    slots, tokens = arguments["cache_indices"], arguments["T"]
    assert starts[-1] == sum(lengths)
    assert_same_meta(meta, sconv.precompute_helion_extend_metadata(batch, tokens, 4, slots, has_history, starts))


def test_all_padding(sconv, device):
    meta = sconv.fused_decode_sconv_metadata(8, torch.full((8,), sconv.PAD_SLOT_ID, device=device))[2]
    assert not meta["cache_mask"].any() and not meta["safe_idx"].any()


@pytest.mark.parametrize("case", [DecodeMetadata(5), ExtendMetadata((3, 0, 2), 2), ExtendMetadata((2, 2), 3)])
def test_out_is_filled_and_returned_and_nothing_around_it(sconv, draw, case):
    problem = draw(case)
    expected = problem.call(sconv.reference)
    buffers = [like.new_full((len(like) + 2, *like.shape[1:]), 77) for like in expected]
    out = {key: buffer[1:-1] for key, buffer in zip(METADATA, buffers, strict=True)}

    results = problem.call(sconv, out=out)

    for key, result, wanted, buffer in zip(METADATA, results, expected, buffers, strict=True):
        assert result is out[key]
        compare_exactly(key, result, wanted)
        assert (buffer[[0, -1]] == buffer.new_tensor(77)).all()


def test_cpu_indices_are_left_to_the_unfused_form(sconv, monkeypatch):
    monkeypatch.setattr(sconv._runtime, "INTERPRETED", False)
    slots = torch.tensor([4, -1])
    assert sconv.fused_extend_sconv_metadata(B=2, T=2, cache_indices=slots, his_mode=3, draft_token_num=1) is None
    meta = sconv.precompute_helion_extend_metadata(2, 4, 4, slots, torch.tensor([True, True]), torch.tensor([0, 1, 3]))
    assert [tensor.flatten().tolist() for tensor in meta.values()] == [[True, False], [4, 0], [0, 1, 3], [0, 1, 1, 1]]
