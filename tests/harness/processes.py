"""Running Python in a fresh process, for settings that are read at import."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from dropin.project import ROOT


def for_any_folder(environment):
    inherited = [os.path.abspath(entry) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {**environment, "PYTHONPATH": os.pathsep.join([str(ROOT / "tools"), *inherited])}


def run_python(*arguments, environment=None, cwd=ROOT, under=()):
    environment = for_any_folder(os.environ if environment is None else environment)
    command = [*under, sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def output_of(*arguments, **options):
    process = run_python(*arguments, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@contextmanager
def forking(environment):
    """Gives a function like `output_of("-m", ...)`, whose processes are forks of one `fork_server`."""
    command, pipe = [sys.executable, "-m", "tests.harness.fork_server"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, env=for_any_folder(environment), stdin=pipe, stdout=pipe) as server:

        def output_of_fork(module, *arguments):
            server.stdin.write(json.dumps([module, *arguments]).encode() + b"\n")
            server.stdin.flush()
            answer = server.stdout.readline()
            assert answer, f"the fork server ended with {server.wait()}"
            code, stdout, stderr = json.loads(answer)
            assert code == 0, f"{stdout}{stderr}exit code {code}"
            return stdout

        yield output_of_fork
