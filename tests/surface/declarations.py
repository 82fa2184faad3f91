"""The public declarations of a header. It reads the plain C and C++ that ours are written in."""

import re

SCOPE = re.compile(
    r"(template ?<[^>]*> )?(typedef )?(namespace|struct|class|enum class|enum)\b ?([\w:]*)[^(]*"
)
# A class that is only announced, and a method that is defined outside its class.
REPEATS = re.compile(r"class \w+|[^(]* \w+::\w+\(.*")


def declarations(header):
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.S)
    yield from re.findall(r"^#define \w+ .*\S", text, flags=re.M)
    yield from _within(" ".join(re.sub(r"^\s*#.*", "", text, flags=re.M).split()), "", public=True)


def _statements(text):
    """Each one's head, and its body if it has one. Braces around an initialiser are no body."""
    start = depth = 0
    opened = None
    for at, char in enumerate(text):
        depth += (char in "({") - (char in ")}")
        head = text[start:at].strip()
        if char == "{" and depth == 1 and text[at - 1] == " " and not head.endswith("="):
            opened = at
        elif char == "}" and depth == 0 and opened:
            yield text[start:opened].strip(), text[opened + 1 : at]
            start, opened = at + 1, None
        elif char == ";" and depth == 0:
            yield head, None
            start = at + 1


def _within(text, scope, public):
    members = 0
    for head, body in _statements(text.replace('extern "C" {', "namespace {")):
        if access := re.match(r"(public|protected|private): ", head):
            public, head = access[1] == "public", head[access.end() :]
        # One word is the name that ends a typedef.
        if not public or (" " not in head.replace("(", " ") and body is None) or head.endswith("detail"):
            continue
        if body is not None and (opens := SCOPE.fullmatch(head)):
            kind, inner = opens[3], scope + opens[4] + "::" * bool(opens[4])
            if kind != "namespace":
                yield f"{scope} {head}".strip()
            if kind.startswith("enum"):
                yield from (
                    f"{inner} {constant.strip()}".strip() for constant in body.split(",") if constant.strip()
                )
            else:
                yield from _within(body, inner, public=kind != "class")
        elif scope and "(" not in head and not re.match(r"using|static|template|class|struct", head):
            # The order of members fixes a struct's layout, and what a braced list initialises.
            yield f"{scope} member {members}: {head}"
            members += 1
        elif not REPEATS.fullmatch(head):
            without_initialisers = head.split(" : ")[0]
            yield f"{scope} {without_initialisers}".strip().replace("( ", "(")
