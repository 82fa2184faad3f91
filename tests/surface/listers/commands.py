"""The flags and JSON of `opwright`, the flags of the packager and of a bundle, and environment variables."""

import json
import re

from json_fields import fields
from products import ROOT, bundle, output, tree

VARIABLE = r"\b(?:OPWRIGHT_\w+|SOURCE_DATE_EPOCH|TMPDIR|[A-Z_]+_(?:ARCH|HOME|PATH|ROOT))\b"
CALL = ["linear", "x=f32[1,16]", "weight=f32[16,16]"]


def flags(name, *command):
    for line in output(*command, "--help").splitlines():
        if option := re.match(r" +(-\w, )?(--[\w-]+)([ =]<?[A-Z]+>?(?:\.\.\.)?(?= ))?", line):
            short, long, value = option.groups()
            yield f"{name} {long}{value or ''}"
            if short:
                yield f"{name} {short[:2]} is {long}"
            # The default version and processor are those of the build.
            if long not in ("--version", "--target") and (default := re.search(r"\[default: (\S+)\]", line)):
                yield f"{name} {long} is by default {default[1]}"
        elif line.startswith(f"Usage: {name} "):
            yield line.removeprefix("Usage: ")


def reports(opwright):
    calls = [["list", "linear"], ["info"], ["plan", *CALL], ["check", "rope"], ["verify"]]
    calls += [["bench", *CALL, "--hot", "--seconds=0"], ["run", *CALL, "-o", tree().with_name("out")]]
    for call in calls:
        report = json.loads(output(opwright, *call, "--json"))
        # Types and the lengths of lists vary with the machine.
        for path, _ in fields(report, f"opwright {call[0]} --json ", tables=(".blocks",)):
            yield path.removesuffix("[]")


def items():
    opwright = tree() / "bin/opwright"
    yield from flags("opwright", opwright)
    for command in re.findall(r"^  (?!help)([a-z]+) ", output(opwright, "--help"), flags=re.M):
        yield from flags(f"opwright {command}", opwright, command)
    yield from reports(opwright)
    yield from flags("bundle", "sh", bundle())
    yield from flags("packaging", "cargo", "run", "--locked", "--quiet", "--package=packaging", "--")
    # The help leaves out other spellings.
    for spellings in re.findall(
        r'(?:alias|aliases|long) = (".*?"|\[.*?\])', read("packaging/src/options.rs")
    ):
        yield from (f"packaging also takes {name}" for name in re.findall('"(.*?)"', spellings))

    documented = {name for page in ROOT.glob("docs/*.md") for name in re.findall(VARIABLE, read(page))}
    sources = (path for folder in ["common", "ffi", "packaging"] for path in (ROOT / folder).rglob("*"))
    for source in sources:
        if source.suffix in (".rs", ".sh", ".bash") and "tests" not in source.relative_to(ROOT).parts:
            code = re.sub(r"^\s*(//|# ).*", "", read(source), flags=re.M)
            yield from (f"variable {name}" for name in documented.intersection(re.findall(VARIABLE, code)))


def read(path):
    return (ROOT / path).read_text()
