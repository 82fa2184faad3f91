"""Lists of modules or weights, as a warning gives them."""

import re


def summary(names: list[str]) -> str:
    """The layers repeat, so one of each kind is named."""
    kinds: dict[str, str] = {}
    for name in names:
        kinds.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "N", name), name)
    return ", ".join(kinds.values()) + (" and their like" if len(kinds) < len(names) else "")
