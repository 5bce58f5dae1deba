"""Inkling's own layer, with a stand-in only for the backend that holds its state."""

from types import SimpleNamespace

import torch
from sglang.kernels.ops.mamba import inkling_sconv_triton as kernels
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.models.inkling_common import sconv

from dropin.paths import watching_launches

BATCH, CHANNELS, WIDTH, PROMPT, DRAFTS = 2, 32, 4, 5, 2


def test_prefill_decode_and_verification_continue_one_convolution(monkeypatch):
    layer = sconv.ShortConvolution(CHANNELS, WIDTH, sconv.SconvType.ATTN, "silu", layer_id=0, tp_rank=0)
    layer.weight.normal_()
    x = torch.randn(BATCH, PROMPT + 1 + DRAFTS, CHANNELS)
    cache, windows = torch.randn(4, WIDTH - 1, CHANNELS), torch.zeros(3, DRAFTS, WIDTH - 1, CHANNELS)
    slots, rows = torch.tensor([3, 1], dtype=torch.int32), torch.tensor([2, 0], dtype=torch.int32)
    state = SimpleNamespace(
        cache_indices=slots, track_conv_indices=None, track_cache_indices=None, verify_scratch_rows=rows
    )
    backend = SimpleNamespace(
        conv_state_metadata=lambda *_: state,
        sconv_state=lambda **_: cache,
        sconv_intermediate_window=lambda **_: windows,
    )
    monkeypatch.setattr(sconv, "get_attn_backend", lambda: backend)

    def step(mode, tokens, metadata):
        state.query_start_loc, state.has_initial_state, state.precomputed = metadata
        drafts = SimpleNamespace(draft_token_num=DRAFTS)
        batch = SimpleNamespace(forward_mode=mode, batch_size=BATCH, mamba_track_mask=None, spec_info=drafts)
        launches = []
        with watching_launches(launches.append):
            y = layer(tokens.reshape(-1, CHANNELS), None, batch)
        assert launches
        return y.view_as(tokens)

    def extend(length, **options):
        return kernels.fused_extend_sconv_metadata(B=BATCH, T=BATCH * length, cache_indices=slots, **options)

    lengths = torch.full((BATCH,), PROMPT, dtype=torch.int32)
    prompt, token, drafts = x.split([PROMPT, 1, DRAFTS], 1)
    results = [
        step(ForwardMode.EXTEND, prompt, extend(PROMPT, his_mode=kernels.HIS_ZEROS, extend_seq_lens=lengths)),
        step(ForwardMode.DECODE, token, kernels.fused_decode_sconv_metadata(BATCH, slots)),
        step(ForwardMode.TARGET_VERIFY, drafts, extend(DRAFTS, his_mode=kernels.HIS_ONES, draft_token_num=DRAFTS)),
    ]
    convolved = torch.conv1d(x.mT, layer.weight, padding=WIDTH - 1, groups=CHANNELS)[..., : x.shape[1]].mT
    torch.testing.assert_close(torch.cat(results, 1), x + torch.nn.functional.silu(convolved))
    assert torch.equal(windows[rows, -1], x[:, 1 - WIDTH :]) and not windows[1].any()
