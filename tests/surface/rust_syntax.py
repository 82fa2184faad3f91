"""Types and signatures from rustdoc's JSON, written as Rust. A path is cut to its last name."""


def tagged(value):
    """The variant of an enum, and what it holds."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def listed(values, spell=None):
    return ", ".join(map(spell or type_, values))


def path(value):
    name = value["path"].split("::")[-1]
    match tagged(value["args"] or "none"):
        case "angle_bracketed", {"args": args, "constraints": constraints}:
            parts = [type_(arg["type"]) if "type" in arg else _argument(arg) for arg in args]
            parts += [
                f"{each['name']} = {type_(each['binding']['equality']['type'])}" for each in constraints
            ]
            return name + (f"<{', '.join(parts)}>" if parts else "")
        case "parenthesized", {"inputs": inputs, "output": output}:
            return f"{name}({listed(inputs)}){_result(output)}"
    return name


def bounds(values):
    def bound(value):
        kind, inner = tagged(value)
        if kind == "trait_bound":
            return "?" * (inner["modifier"] == "maybe") + path(inner["trait"])
        return inner if kind == "outlives" else f"use<{listed(inner, lambda each: tagged(each)[1])}>"

    return " + ".join(map(bound, values))


def type_(value):
    match tagged(value):
        case "primitive" | "generic", name:
            return name
        case "resolved_path", inner:
            return path(inner)
        case "borrowed_ref", {"lifetime": lifetime, "is_mutable": mutable, "type": inner}:
            return f"&{lifetime + ' ' if lifetime else ''}{'mut ' * mutable}{type_(inner)}"
        case "raw_pointer", {"is_mutable": mutable, "type": inner}:
            return f"*{'mut' if mutable else 'const'} {type_(inner)}"
        case "slice", inner:
            return f"[{type_(inner)}]"
        case "array", {"type": inner, "len": length}:
            return f"[{type_(inner)}; {length}]"
        case "tuple", members:
            return f"({listed(members)})"
        case "impl_trait", inner:
            return f"impl {bounds(inner)}"
        case "dyn_trait", {"traits": traits}:
            return "dyn " + " + ".join(path(each["trait"]) for each in traits)
        case "function_pointer", {"sig": sig}:
            return f"fn({listed(each for _, each in sig['inputs'])}){_result(sig['output'])}"
        case "qualified_path", {"self_type": owner, "name": name}:
            return f"{type_(owner)}::{name}"
    raise ValueError(f"rustdoc has a kind of type that is new here: {value}")


def generics(value):
    def parameter(each):
        kind, inner = tagged(each["kind"])
        limit = bounds(inner["bounds"]) if kind == "type" else kind == "const" and type_(inner["type"])
        return each["name"] + (f": {limit}" if limit else "")

    parts = [parameter(each) for each in value["params"] if not each["name"].startswith("impl ")]
    for each in value["where_predicates"]:
        if inner := each.get("bound_predicate"):
            parts.append(f"{type_(inner['type'])}: {bounds(inner['bounds'])}")
    return f"<{', '.join(parts)}>" if parts else ""


def function(value):
    sig, header = value["sig"], value["header"]
    inputs = ", ".join(f"{name}: {type_(each)}" for name, each in sig["inputs"])
    head = "const " * header["is_const"] + "unsafe " * header["is_unsafe"]
    return f"{head}fn{generics(value['generics'])}({inputs}){_result(sig['output'])}"


def _argument(value):
    return value.get("lifetime") or value["const"]["expr"]


def _result(output):
    return f" -> {type_(output)}" if output else ""
