from pathlib import Path


def pytest_ignore_collect(collection_path, config):
    """A framework's tests need its own environment, so they run only when their folder is named."""
    if collection_path.parent == Path(__file__).parent and collection_path.is_dir():
        named = (Path(config.invocation_params.dir, argument).resolve() for argument in config.args)
        return None if any(path.is_relative_to(collection_path) for path in named) else True
    return None
