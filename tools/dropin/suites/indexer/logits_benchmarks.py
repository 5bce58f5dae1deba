# PLACEHOLDER


def checks(on_gpu: bool) -> dict:
    return {}


def benchmarks() -> dict:
    return {}


def curves() -> dict:
    return {}
