#!/usr/bin/env python3
"""Adds a working operator, and its family if that is new, then regenerates the bindings and pages."""

import argparse
import json
import keyword
import os
import re
import subprocess
import sys
from pathlib import Path
from string import Template

ROOT = Path(__file__).resolve().parents[1]
TEMPLATES = ROOT / "scripts/scaffold"
MODULES = ("host", "tiling", "kernel/cpu", "kernel/reference")

# An operator's name becomes a function in every language, beside those of opwright itself.
RESERVED = {*keyword.kwlist, *(TEMPLATES / "reserved.txt").read_text().split()}


class Refusal(Exception):
    """Why nothing was added."""


class Edits:
    """New texts for files, or None to delete one. They are written together and can be undone."""

    def __init__(self) -> None:
        self.texts: dict[Path, str | None] = {}

    def exists(self, path: Path) -> bool:
        return path in self.texts or path.exists()

    def create(self, path: Path, template: Path, names: dict[str, str]) -> None:
        if self.exists(path) or path.with_suffix("").is_dir():
            raise Refusal(f"{path.relative_to(ROOT)} exists already")
        self.texts[path] = Template(template.read_text()).substitute(names)

    def read(self, path: Path) -> str:
        return self.texts.get(path) or path.read_text()

    def move(self, source: Path, target: Path) -> None:
        self.texts[target], self.texts[source] = self.read(source), None

    def replace(self, path: Path, pattern: str, replacement: str) -> None:
        self.texts[path], count = re.subn(pattern, replacement, self.read(path), count=1, flags=re.MULTILINE)
        if not count:
            raise Refusal(f"{path.relative_to(ROOT)} has nothing like {pattern!r} to add to")

    def apply(self, commands: list[list[str]]) -> None:
        """Writes the files and runs the commands. If one fails, everything goes back as it was."""
        touched = [*self.texts, ROOT / "Cargo.lock"]
        before = {path: path.read_bytes() for path in touched if path.exists()}
        new_folders = {folder for path in touched for folder in path.parents if not folder.exists()}
        try:
            for path, text in self.texts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                if text is None:
                    path.unlink()
                else:
                    path.write_text(text)
            for command in commands:
                subprocess.run(command, cwd=ROOT, check=True)
        except BaseException:
            for path in touched:
                if path in before:
                    path.write_bytes(before[path])
                else:
                    path.unlink(missing_ok=True)
            for folder in sorted(filter(Path.exists, new_folders), reverse=True):
                folder.rmdir()
            raise


def parse(typed: str) -> tuple[str, str]:
    parts = [part.strip().lower().replace("-", "_") for part in typed.split("/")]
    if len(parts) != 2:
        raise Refusal(f"expected FAMILY/NAME, such as add/group_norm, got {typed!r}")
    for part in parts:
        if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", part):
            raise Refusal(f"expected a name in snake case, such as group_norm, got {part!r}")
        if part in RESERVED:
            raise Refusal(f"{part} is a reserved word in Rust, C++, Python or opwright")
    return parts[0], parts[1]


def add_family(edits: Edits, family: str) -> None:
    if re.search(rf'^name = "{family}"$', (ROOT / "Cargo.lock").read_text(), re.MULTILINE):
        raise Refusal(f"the workspace uses a crate named {family} already")
    for template in sorted((TEMPLATES / "family").rglob("*.in")):
        path = ROOT / "ops" / family / template.relative_to(TEMPLATES / "family").with_suffix("")
        edits.create(path, template, {"family": family})
    registry, feature = ROOT / "ops/registry", r"^(add = \[.*\n(?:.+\n)*)"
    edits.replace(ROOT / "Cargo.toml", r"^(?=opwright = )", f'{family} = {{ path = "ops/{family}" }}\n')
    dependency = f"{family} = {{ workspace = true, optional = true }}\n"
    edits.replace(registry / "Cargo.toml", r"^(add = \{.*\n(?:.+\n)*)", rf"\1{dependency}")
    edits.replace(registry / "Cargo.toml", r"^(all = \[[^]]*?),?\s*\]", rf'\1, "{family}"]')
    edits.replace(registry / "Cargo.toml", feature, rf'\1{family} = ["dep:{family}"]\n')
    edits.replace(registry / "src/lib.rs", r"^(families! \{[^}]*)", rf'\1    "{family}" => {family},\n')
    edits.replace(ROOT / "ffi/cli/Cargo.toml", feature, rf'\1{family} = ["opwright/{family}"]\n')


def add_operator(edits: Edits, family: str, name: str) -> list[Path]:
    source = ROOT / "ops" / family / "src"
    names = {"name": name, "Name": "".join(map(str.capitalize, name.split("_"))), "NAME": name.upper()}
    files = [source / module / f"{name}.rs" for module in MODULES]
    for module, file in zip(MODULES, files, strict=True):
        edits.create(file, TEMPLATES / "operator" / f"{Path(module).name}.rs.in", names)
        parent = source / module / "mod.rs"
        if not edits.exists(parent):
            edits.move(source / f"{module}.rs", parent)
        edits.replace(parent, r"\A((?://!.*\n)*)\n?", rf"\1\npub(crate) mod {name};\n")
    library = source / "lib.rs"
    edits.replace(library, r"^(mod tiling;\n(?:.+\n)*)\n", rf"\1\npub use host::{name}::*;\n")
    separator = "" if "= &[];" in edits.read(library) else ", "
    edits.replace(library, r"(DEFINITIONS\b[^=]*=\s*&\[[^]]*?),?\s*\];", rf"\1{separator}&{names['NAME']}];")
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operator", metavar="FAMILY/NAME", help="such as add/group_norm")
    family, name = parse(parser.parse_args().operator)
    operators = json.loads((ROOT / "ops/ops.json").read_text())["operators"]
    # C and C++ drop the underscores.
    for other in operators:
        if other["name"].replace("_", "") == name.replace("_", ""):
            raise Refusal(f"the family {other['family']} has the operator {other['name']} already")

    edits = Edits()
    if not (ROOT / "ops" / family).exists():
        add_family(edits, family)
    files = add_operator(edits, family, name)
    cargo = os.environ.get("CARGO", "cargo")
    edits.apply([[cargo, "run", "--package", "opwright-codegen"]])
    subprocess.run([cargo, "fmt", "--package", family], cwd=ROOT, check=False)
    print(f"Added {name}, which multiplies by a number. Make it yours in:")
    print(*(f"  {file.relative_to(ROOT)}" for file in files), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except (Refusal, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}; nothing was changed")
