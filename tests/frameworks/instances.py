def with_fields(cls, **fields):
    """For a backend or a layer whose constructor needs a GPU."""
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance
