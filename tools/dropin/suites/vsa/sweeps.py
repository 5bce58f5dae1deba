"""The curves of `dropin bench --sweep`."""

from ...workload import Curve


def cases() -> dict[str, Curve]:
    return {}
