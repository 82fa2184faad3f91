"""What the libraries export, and what the C headers declare."""

from declarations import declarations
from products import output, tree


def items():
    for library in ["libcust_opapi.so", "libopwright_runtime.so"]:
        symbols = output(
            "nm", "--dynamic", "--defined-only", "--just-symbols", tree() / "op_api/lib" / library
        )
        yield from (f"{library}: {symbol}" for symbol in symbols.split())
    include = tree() / "op_api/include"
    for header in include.rglob("*.h"):
        if header.parent.name != "detail":
            yield from (f"{header.relative_to(include)}: {line}" for line in declarations(header))
