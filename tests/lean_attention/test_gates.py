"""The gates and launch parameters give SGLang's answers."""

from types import SimpleNamespace

import pytest
import torch

MULTIPLIER = "SGLANG_FORCE_LEAN_GRID_CU_MULT"


@pytest.mark.parametrize(
    ("heads", "group", "is_mla", "first_batch"),
    [(28, 7, False, 16), (64, 64, False, 16), (4, 0, False, 16), (128, 128, True, 8), (2, 1, True, 8)],
)
def test_capture_policy_starts_at_a_batch(lean, heads, group, is_mla, first_batch):
    answers = [lean.lean_capture_policy(heads, group, batch=batch, is_mla=is_mla) for batch in range(-1, 40)]
    assert answers == [batch >= first_batch for batch in range(-1, 40)]


@pytest.mark.parametrize(("heads", "group"), [(2, 1), (48, 48), (21, 7)])
def test_capture_policy_never_takes_fewer_than_four_tiles(lean, heads, group):
    assert lean.lean_capture_policy(heads, group, batch=32) is False


@pytest.mark.parametrize(
    ("heads", "group", "batch", "is_mla", "shortest"),
    [
        (16, 1, 1, False, 16384),
        (16, 1, 7, False, 5461),
        (16, 1, 64, False, 4096),
        (15, 1, 3, False, 65536),
        (28, 7, 1, False, 65536),
        (28, 7, 8, False, 16384),
        (49, 49, 256, False, 4096),
        (3, 1, 7, False, 131072),
        (48, 48, 8, False, 65536),
        (128, 128, 8, True, 4096),
    ],
)
def test_gate_opens_at_an_average_length(lean, heads, group, batch, is_mla, shortest):
    def gate(total):
        return lean.lean_decode_seqlen_gate(heads, group, batch=batch, seq_lens_sum=total, is_mla=is_mla)

    totals = (None, 2048, batch * shortest - 1, batch * shortest, batch * 131072)
    assert [gate(total) for total in totals] == [False, False, False, True, True]


@pytest.mark.parametrize(("batch", "is_mla"), [(0, False), (-1, False), (0, True), (1, True), (7, True)])
def test_gate_stays_shut_for_small_batches(lean, batch, is_mla):
    assert lean.lean_decode_seqlen_gate(128, 128, batch, 1 << 30, is_mla) is False


@pytest.mark.parametrize(
    ("multiprocessors", "hip", "multiplier", "kv_heads", "group", "expected"),
    [
        (132, None, "", 8, 4, (132, False, 1)),
        (132, None, "1.9", 8, 4, (251, False, 1)),
        (132, None, "0", 8, 4, (1, False, 1)),
        (None, None, "", 8, 4, (304, False, 1)),
        (110, "7.0", "", 8, 16, (104, True, 8)),
        (110, "7.0", "0.01", 16, 1, (8, True, 8)),
        (110, "7.0", "", 4, 7, (110, False, 1)),
        (110, "7.0", "", 8, 17, (110, False, 1)),
    ],
)
def test_launch_parameters(lean, monkeypatch, multiprocessors, hip, multiplier, kv_heads, group, expected):
    cards = [SimpleNamespace(multi_processor_count=multiprocessors)]
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: multiprocessors is not None)
        patch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        patch.setattr(torch.version, "hip", hip)
        patch.setenv(MULTIPLIER, multiplier)
        assert lean._lean_decode_launch_params(kv_heads, group) == expected
    assert lean._LEAN_BLOCK_M == 16


@pytest.mark.parametrize("text", ["twice", "nan", "inf"])
def test_bad_multiplier_is_named(lean, monkeypatch, text):
    monkeypatch.setenv(MULTIPLIER, text)
    with pytest.raises(ValueError, match=f"{MULTIPLIER} .* got '{text}'"):
        lean._lean_decode_launch_params(8, 4)


def test_many_elements_are_no_flag(lean):
    with pytest.raises(TypeError, match="is_mla must be True or False"):
        lean.lean_capture_policy(8, 1, 8, torch.ones(2))
    with pytest.raises(TypeError, match="is_mla must be True or False"):
        lean.lean_decode_seqlen_gate(8, 1, 8, None, torch.ones(2))
