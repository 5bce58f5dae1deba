"""A whole server, whose spawned scheduler is reached only by DROPIN_KERNELS."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import requests
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from dropin.project import ROOT

PROMPTS, NEW_TOKENS = [[5, 6, 7, 8], list(range(20, 57))], 4
OPTIONS = """--device cpu --attention-backend triton --sampling-backend pytorch --grammar-backend none
--skip-tokenizer-init --skip-server-warmup --disable-overlap-schedule
--max-total-tokens 256 --context-length 64 --max-running-requests 2"""
MOST_SECONDS = 400


@contextmanager
def server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", f"{__package__}.serve", "serve", "--model-path", str(folder), *OPTIONS.split()]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = {**os.environ, "LAUNCH_LOG": str(folder / "launches")}
    with open(folder / "output", "w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + MOST_SECONDS
        while "ready to roll" not in (text := (folder / "output").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.2)
        yield process.pid, f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_server_decodes_on_our_kernel_as_transformers_does(tmp_path):
    # GPT-2 has no RoPE, for which SGLang needs a compiled extension even on a CPU.
    sizes = {"vocab_size": 128, "n_embd": 128, "n_layer": 1, "n_head": 2, "n_positions": 64}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2, bos_token_id=None, eos_token_id=None))
    model.half().eval().save_pretrained(tmp_path)

    with server(tmp_path) as (launcher, url), requests.Session() as session:
        session.trust_env = False
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
        body = {"input_ids": PROMPTS, "sampling_params": sampling, "return_logprob": True}
        replies = session.post(f"{url}/generate", json=body, timeout=MOST_SECONDS).json()

    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens = reply["output_ids"]
        logits = model.float()(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
        expected, best = logits.log_softmax(-1).max(-1)
        assert tokens == best.tolist()
        served = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
        torch.testing.assert_close(served, expected, atol=0.02, rtol=0)
    launches = [line.split() for line in (tmp_path / "launches").read_text().splitlines()]
    assert len(launches) >= NEW_TOKENS - 1
    assert all(int(pid) != launcher and "lean_attention" in module for pid, module in launches)
    assert "dropin hands" not in (tmp_path / "output").read_text()
