"""Compares parts of the public surface with their snapshots, PART.txt in this folder.

A line is one thing that a program may rely on. Lines are cut so that a compatible change, such as a new
option, only adds some, and any other change, such as a new required parameter, takes one away.
"""

import argparse
import importlib
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
PARTS = sorted(path.stem for path in (FOLDER / "listers").glob("*.py"))


def show(heading, sign, lines):
    if lines:
        print(heading, *(f"  {sign} {line}" for line in sorted(lines)), sep="\n")


def holds(part, record):
    snapshot = FOLDER / f"{part}.txt"
    promised = set(snapshot.read_text().splitlines()) if snapshot.exists() else set()
    found = set(importlib.import_module(f"listers.{part}").items())
    gone, new = promised - found, found - promised
    show(f"{part}: removing or changing these breaks the promise to programs that use them:", "-", gone)
    if gone:
        show("These are new, and may be what they became:", "+", new)
    elif record:
        snapshot.write_text("".join(f"{line}\n" for line in sorted(found)))
        print(f"{part}: {len(found)} items, {len(new)} of them newly recorded")
    elif new:
        show(f"{part}: these are new. To promise them for good, run tests/surface/record.sh:", "+", new)
    else:
        print(f"{part}: {len(found)} items, as recorded")
    return not gone and (record or not new)


parser = argparse.ArgumentParser(prog="python3 tests/surface", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
parser.add_argument("--record", action="store_true", help="add what is new; it never drops a line")
options = parser.parse_args()
results = [holds(part, options.record) for part in options.parts or PARTS]
sys.exit(not all(results))
