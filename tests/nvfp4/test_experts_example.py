import os
import re
import socket

import pytest

from ..harness.processes import output_of


@pytest.mark.slow
def test_two_ranks_give_one_ranks_answer(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    output = output_of(*launcher, "examples/shard_experts.py", environment=environment)
    assert float(re.search(r"2 ranks, \d+ experts: at most (\S+)", output)[1]) < 2**-7
