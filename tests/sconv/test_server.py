"""Requests share a cache as in a server, and each gets the outputs of one plain convolution of its tokens."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch
from torch.nn import functional

from dropin.parity import compare
from dropin.suites.sconv.cases import output_tolerance

LANES, SLOTS, DRAFTS = 4, 6, 3


@dataclass
class Request:
    tokens: torch.Tensor
    prompt: int
    slot: int
    cached: int  # the leading tokens that came with a snapshot, and so have no output
    outputs: list = field(default_factory=list)

    @property
    def done(self):
        return self.cached + sum(map(len, self.outputs))

    def upcoming(self, count):
        return self.tokens[self.done : self.done + count]


class Server:
    def __init__(self, sconv, weight, activation):
        self.sconv, self.weight, self.activation = sconv, weight, activation
        self.channels, self.kept = len(weight), weight.shape[1] - 1
        self.cache = weight.new_full((SLOTS, self.kept, self.channels), torch.nan)
        self.free, self.running, self.finished, self.snapshots = list(range(SLOTS)), [], [], []
        self.random, self.events = random.Random(0), Counter()
        # The decode step's inputs stay in place, for the graph's sake.
        self.x, self.slots = weight.new_zeros(LANES, self.channels), torch.full((LANES,), -1)
        self.track_mask, self.track_slots = torch.zeros(LANES, dtype=torch.bool), torch.zeros(LANES, dtype=torch.int32)
        self.graph = None
        if weight.is_cuda:
            self._decode_step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.y = self._decode_step()
            self.graph = graph

    def join(self):
        """A request starts from a snapshot of another's prefix if there is one, and else in a stale slot."""
        if len(self.running) == LANES or not (self.snapshots or self.free):
            return
        self.events["resumed" if self.snapshots else "joined"] += 1
        prefix, slot = self.snapshots.pop() if self.snapshots else (self._noise(0), self.free.pop(0))
        prompt = len(prefix) + self.random.choice([1, 2, 5, 12])
        tokens = torch.cat([prefix, self._noise(prompt - len(prefix) + self.random.randint(1, 6))])
        self.running.append(Request(tokens, prompt, slot, len(prefix)))

    def leave(self):
        for request in [request for request in self.running if request.done == len(request.tokens)]:
            self.running = [other for other in self.running if other is not request]
            self.finished.append(request)
            self.cache[request.slot] = torch.nan
            self.free.append(request.slot)

    def prefill(self):
        lanes = self._lanes(prefilling=True)
        chunks = [r.upcoming(min(self.random.choice([0, 1, 2, 9]), r.prompt - r.done)) if r else None for r in lanes]
        chunks = [self._noise(2) if chunk is None else chunk for chunk in chunks]
        x, slots = torch.cat(chunks), self._slots_of(lanes)
        starts, has_history, meta = self.sconv.fused_extend_sconv_metadata(
            B=LANES, T=len(x), cache_indices=slots, his_mode=self.sconv.HIS_PREFIX,
            extend_seq_lens=torch.tensor([len(chunk) for chunk in chunks]),
            his_src=torch.tensor([r.done if r else 1 for r in lanes]),
        )  # fmt: skip
        y = self.sconv.causal_conv1d(x, self.weight, self.cache, **meta, activation=self.activation)
        self.sconv.update_sconv_cache(x, self.cache, slots, has_history, starts)
        for request, outputs in zip(lanes, y.split([len(chunk) for chunk in chunks]), strict=True):
            if request:
                self.events["continued a prompt"] += request.done > 0 and len(outputs) > 0
                request.outputs.append(outputs)

    def decode(self):
        lanes = self._lanes(prefilling=False)
        self.x.copy_(torch.cat([r.upcoming(1) if r else self._noise(1) for r in lanes]))
        self.slots.copy_(self._slots_of(lanes))
        # A padded lane asks to be tracked into slot 0.
        self.track_mask.copy_(self.slots < 0)
        self.track_slots.zero_()
        for lane, request in enumerate(lanes):
            if request and self.free and not self.snapshots and self.random.random() < 0.3:
                self.snapshots.append((request.tokens[: request.done + 1], self.free.pop(0)))
                self.track_mask[lane], self.track_slots[lane] = True, self.snapshots[-1][1]
        if self.graph:
            self.graph.replay()
        y = self.y.clone() if self.graph else self._decode_step()
        for request, output in zip(lanes, y, strict=True):
            if request:
                self.events["decoded"] += 1
                request.outputs.append(output[None])

    def verify(self):
        lanes = self._lanes(prefilling=False)
        right = [r.upcoming(self.random.randint(1, DRAFTS)) if r else self._noise(1) for r in lanes]
        x = torch.cat([torch.cat([tokens, self._noise(DRAFTS - len(tokens))]) for tokens in right])
        slots, accepted = self._slots_of(lanes), torch.tensor([len(tokens) for tokens in right])
        meta = self.sconv.fused_extend_sconv_metadata(
            B=LANES, T=len(x), cache_indices=slots, his_mode=self.sconv.HIS_ONES, draft_token_num=DRAFTS
        )[2]
        y = self.sconv.causal_conv1d(x, self.weight, self.cache, **meta, activation=self.activation)
        commit = self.random.choice([self._commit_saved_window, self._commit_in_place])
        commit(x, slots, accepted)
        for request, outputs, tokens in zip(lanes, y.split(DRAFTS), right, strict=True):
            if request:
                self.events[commit.__name__] += 1
                self.events["rejected a draft"] += len(tokens) < DRAFTS
                request.outputs.append(outputs[: len(tokens)])

    def _commit_saved_window(self, x, slots, accepted):
        windows = x.new_full((LANES, DRAFTS, self.kept, self.channels), torch.nan)
        self.sconv.save_intermediate_conv_windows(self.cache, x, slots, windows, LANES, DRAFTS)
        live = slots >= 0
        self.cache[slots[live]] = windows[live, accepted[live] - 1]

    def _commit_in_place(self, x, slots, accepted):
        self.sconv.fused_draft_extend_sconv_cache(x, self.cache, slots, accepted, DRAFTS)

    def _decode_step(self):
        mask = self.sconv.fused_decode_sconv_metadata(LANES, self.slots)[2]["cache_mask"]
        return self.sconv.fused_causal_conv1d_update_decode(
            self.x, self.weight, self.cache, self.slots, mask, self.activation,
            track_mask=self.track_mask, track_indices=self.track_slots,
        )  # fmt: skip

    def _lanes(self, prefilling):
        """The requests in that phase, in random lanes, with None for padding."""
        requests = [request for request in self.running if (request.done < request.prompt) == prefilling]
        self.events["padded"] += 0 < len(requests) < LANES
        return self.random.sample(requests + [None] * (LANES - len(requests)), LANES)

    def _slots_of(self, lanes):
        return torch.tensor([request.slot if request else -1 for request in lanes], dtype=torch.int32)

    def _noise(self, count):
        return torch.randn(count, self.channels, dtype=self.weight.dtype)


def plain_convolution(tokens, weight, activation, dtype):
    x, width = tokens.cpu().to(dtype), weight.shape[1]
    total = functional.conv1d(
        functional.pad(x.T, (width - 1, 0)), weight.cpu().to(dtype)[:, None], groups=len(weight)
    ).T
    return (functional.silu(total) if activation else total) + x


@pytest.mark.parametrize(
    ("dtype", "width", "activation"),
    [
        (torch.bfloat16, 4, None),
        pytest.param(torch.float32, 7, "silu", marks=pytest.mark.gpu),
        pytest.param(torch.float16, 2, None, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_every_request_gets_its_own_convolution(sconv, device, dtype, width, activation):
    channels, requests = (2048, 60) if device == "cuda" else (24, SLOTS + 1)
    torch.manual_seed(0)
    with torch.device(device):
        server = Server(sconv, torch.randn(channels, width, dtype=dtype), activation)
        while len(server.finished) < requests:
            server.join()
            server.random.choice([server.prefill, server.prefill, server.decode, server.verify])()
            server.leave()

    assert len(+server.events) == 8, server.events
    assert len({request.slot for request in server.finished}) < len(server.finished)
    for request in server.finished:
        exact, rough = (
            plain_convolution(request.tokens, server.weight, activation, precision)[request.cached :]
            for precision in (torch.float64, torch.float32)
        )
        compare("y", torch.cat(request.outputs).cpu(), exact, rough, output_tolerance(dtype))
