"""Running Python in a fresh process, for settings that are read at import."""

import os
import subprocess
import sys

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
