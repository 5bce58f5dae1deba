from typing import Any


def declines(call: Any, device: Any) -> str:
    return "it is not written"
