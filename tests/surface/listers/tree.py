"""The files of an installed tree, the fields of those that programs read, and the operators' arguments."""

import json
import re

from json_fields import fields
from products import tree


def items():
    yield from (f"file {path.relative_to(tree())}" for path in tree().rglob("*") if is_public(path))
    yield from (f"version.info {key}" for key in re.findall(r"^\w+", read("version.info"), flags=re.M))
    package = read("share/cmake/opwright/opwrightConfig.cmake")
    yield from (f"cmake opwright::{name}" for name in re.findall(r"_opwright_import\((\w+)", package))
    for name in ["manifest.json", "share/ops.json"]:
        document = json.loads(read(name))
        yield f"{name} has format {document['format']}"
        found = fields(document, f"{name} ", tables=(".files", ".operators"))
        yield from (f"{path}: {kind}" for path, kind in found if kind not in ("NoneType", "list"))
    for operator in json.loads(read("share/ops.json"))["operators"]:
        name = f"operator {operator['family']}/{operator['name']}"
        for at, output in enumerate(operator["outputs"]):
            yield f"{name} gives {at}: {output['name']}"
            yield from (f"{name} may write {at} over {each}" for each in output.get("may_replace", []))
        for param in operator["params"]:
            forms = param.get("dtypes", []) + param.get("choices", []) + ["packed"] * param.get("packable", 0)
            yield from (f"{name} takes {param['name']}: {form}" for form in forms or [param["kind"]])


def is_public(path):
    return path.is_file() and path.parent.name != "detail"


def read(name):
    return (tree() / name).read_text()
