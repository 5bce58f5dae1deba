"""`vllm serve`, with nothing but DROPIN_KERNELS set, answers from a spawned engine that its plugin loader reached."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx2 as httpx

from .model import ENGINE, NEW_TOKENS

# The second crosses into another page while it is decoded.
PROMPTS = [[5, 9, 2], list(range(3, 66))]


@contextmanager
def serving(folder, log, **settings):
    with tempfile.TemporaryDirectory() as short:
        socket = f"{short}/socket"
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--uds", socket]
        options = {**ENGINE, "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
        for name, value in options.items():
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [json.dumps(value)])]
        environment = os.environ | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **settings}
        with log.open("w") as output:
            server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        try:
            deadline = time.monotonic() + 600
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
                time.sleep(0.2)
            with httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost") as client:
                yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def test_a_server_on_ampere_without_flash_mlas_extensions(checkpoint, tmp_path):
    """Neither Marlin nor FlashMLA can run here, so a right answer is ours."""
    log, settings = tmp_path / "log", {"PRETENDED_CAPABILITY": "80", "WITHOUT_FLASHMLA": "1"}
    request = {"prompt": PROMPTS, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    request |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    with serving(checkpoint.folder, log, DROPIN_KERNELS="1", **settings) as client:
        response = client.post("/v1/completions", json=request, timeout=600)
    assert response.is_success, response.text + log.read_text()[-5000:]
    assert re.search(r"attention .* FLASHMLA ", log.read_text()) and "dropin hands" not in log.read_text()
    for prompt, choice in zip(PROMPTS, response.json()["choices"], strict=True):
        checkpoint.assert_predicts(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
