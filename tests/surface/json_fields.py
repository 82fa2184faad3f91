"""The fields of a JSON document."""


def fields(value, path, tables=()):
    """The path of each value, with its type. The keys of the objects named in `tables` are data."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields(member, f"{path}.{'*' if path.endswith(tables) else key}", tables)
    elif isinstance(value, list) and value:
        for member in value:
            yield from fields(member, f"{path}[]", tables)
    else:
        yield path, type(value).__name__
