"""What the C++ headers declare."""

import re

from declarations import declarations
from products import tree


def items():
    include = tree() / "op_api/include"
    for header in include.rglob("*.hpp"):
        yield from (f"{header.relative_to(include)}: {line}" for line in declarations(header))
    # The one public type among what cxx generates.
    bridge = (include / "opwright/detail/bridge.h").read_text()
    kinds = re.search(r"enum class ErrorKind[^;{]*\{(.*?)\}", bridge, flags=re.S)[1]
    yield from (
        f"opwright/tensor.hpp: opwright::ErrorKind:: {kind}" for kind in re.findall(r"\w+ = \d+", kinds)
    )
