"""`sglang serve`, in which every process logs our launches to LAUNCH_LOG. Only the plugin installs anything."""

import os

from dropin.aliases import overlay

_load = overlay.load


def _log(launch):
    with open(os.environ["LAUNCH_LOG"], "a") as log:
        print(os.getpid(), launch.kernel.fn.__module__, file=log)


def _load_and_watch(name):
    kernel = _load(name)
    kernel._runtime.launch.WATCHERS[:] = [_log]
    return kernel


# Not under the guard below, since a spawned worker runs this file too.
overlay.load = _load_and_watch

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
