"""The cargo features of the crate `opwright`, and every item that it gives a name."""

import functools
import json

import rust_syntax as syntax
from products import TARGET, output

# RUSTC_BOOTSTRAP, which rustdoc's JSON needs, would make cargo rebuild a folder that others use.
FOLDER = TARGET / "surface"
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}


@functools.cache
def crate(name):
    file = FOLDER / f"doc/{name}.json"
    return json.loads(file.read_text()) if file.exists() else None


def names(home, module):
    """For each name that a module exports, the crate that defines it and, if that is ours, the item."""
    globbed, own = {}, {}
    for item in children(home, module["inner"]["module"]["items"]):
        if not (use := item["inner"].get("use")):
            own[item["name"]] = home, item
        elif use["is_glob"]:
            globbed |= names(*definition(home, use["id"]))
        else:
            own[use["name"]] = definition(home, use["id"])
    return globbed | own


def definition(home, id_):
    if item := home["index"].get(str(id_)):
        return home, item
    wanted = home["paths"][str(id_)]
    if not (other := crate(wanted["path"][0])):
        return wanted["path"][0], None
    same = (
        key for key, each in other["paths"].items() if {**each, "crate_id": 0} == {**wanted, "crate_id": 0}
    )
    return other, other["index"][next(same)]


def children(home, ids):
    return [home["index"][str(id_)] for id_ in ids if id_ is not None]


def fields(home, item, shape):
    """A struct's or a variant's public fields, and their list if a program may spell them all out."""
    kind, inner = syntax.tagged(shape)
    ids = inner if kind == "tuple" else (inner or {}).get("fields", [])
    hidden = None in ids if kind == "tuple" else (inner or {}).get("has_stripped_fields")
    found = children(home, ids)
    return found, "" if hidden else closed(item, found)


def closed(item, members):
    return "" if "non_exhaustive" in item["attrs"] else f" {{{', '.join(each['name'] for each in members)}}}"


def describe(name, home, item):
    kind, inner = syntax.tagged(item["inner"]) if item else ("foreign", None)
    members = []
    match kind:
        case "foreign":
            yield f"{name}: from {home}"
        case "module":
            for member, where in names(home, item).items():
                yield from describe(f"{name}::{member}", *where)
        case "function":
            yield f"{name}: {syntax.function(inner)}"
        case "struct" | "variant":
            members, listing = fields(home, item, inner["kind"])
            yield f"{name}: {kind}{syntax.generics(inner['generics']) if kind == 'struct' else ''}{listing}"
        case "enum":
            members = children(home, inner["variants"])
            yield f"{name}: enum{syntax.generics(inner['generics'])}{closed(item, members)}"
        case "trait":
            members = children(home, inner["items"])
            required = [each for each in members if not each["inner"].get("function", {}).get("has_body")]
            head = "unsafe " * inner["is_unsafe"] + "dyn " * inner["is_dyn_compatible"] + "trait"
            supertraits = f": {syntax.bounds(inner['bounds'])}" if inner["bounds"] else ""
            yield f"{name}: {head}{syntax.generics(inner['generics'])}{supertraits}{closed(item, required)}"
            for each in children(home, inner["implementations"]):
                yield f"{name}: impl for {syntax.type_(each['inner']['impl']['for'])}"
        case "struct_field":
            yield f"{name}: field {syntax.type_(inner)}"
        case "macro" | "assoc_type":
            yield f"{name}: {kind.replace('_', ' ')}"
        case _:
            yield f"{name}: {kind.replace('_', ' ')} {syntax.type_(inner['type'])}"
    for member in members:
        yield from describe(f"{name}::{member['name']}", home, member)
    if kind in ("struct", "enum"):
        for each in children(home, inner["impls"]):
            yield from implementation(name, home, each["inner"]["impl"])


def implementation(name, home, block):
    if block["blanket_impl"] or block["is_negative"]:
        return
    owner = syntax.type_(block["for"])
    if not block["trait"]:
        for member in children(home, block["items"]):
            yield from describe(f"{name}{''.join(owner.partition('<')[1:])}::{member['name']}", home, member)
    elif (trait := syntax.path(block["trait"])) not in UNSTABLE_TRAITS:
        types = [each for each in children(home, block["items"]) if "assoc_type" in each["inner"]]
        given = "".join(
            f", {each['name']} = {syntax.type_(each['inner']['assoc_type']['type'])}" for each in types
        )
        yield f"{name}: impl {trait}{'' if block['is_synthetic'] else f' for {owner}'}{given}"


def items():
    packages = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1"))["packages"]
    ours = [
        each for each in packages if each["manifest_path"].rsplit("/", 2)[0].endswith(("/common", "/ops"))
    ]
    output(
        *("cargo", "doc", "--locked", "--quiet", "--no-deps", "--lib", f"--target-dir={FOLDER}"),
        *(f"--package={each['name']}" for each in ours),
        RUSTC_BOOTSTRAP="1",
        RUSTDOCFLAGS="-Zunstable-options --output-format=json",
    )
    features = next(each["features"] for each in ours if each["name"] == "opwright")
    yield from (f"feature {name}" for name in features)
    yield from (
        f"feature {name} has {other}" for name in features for other in features[name] if other in features
    )
    home = crate("opwright")
    yield from describe("opwright", home, home["index"][str(home["root"])])
