"""The examples that take minutes: bundles, the benchmark, and a project that depends on this one."""

import json

import examples
import pytest
from checkout import ROOT, TARGET, repository


def test_bundles(user_in_checkout):
    full, small = user_in_checkout.shell(examples.PACKAGE).split()
    names = user_in_checkout.shell(f"sh {small} --info").split("operators=")[1].split()[0].split(",")
    assert {"ffn", "rope", "pack"} <= set(names) and "attention" not in names
    assert ",attention," in user_in_checkout.shell(f"sh {full} --info")


def test_bench(user_with_tree):
    workloads = json.loads((ROOT / "ffi/cli/workloads.json").read_text())
    printed = user_with_tree.shell(examples.BENCH)
    assert [each["name"] for each in workloads if each["name"] not in printed] == []


@pytest.mark.parametrize(
    ("manifest", "program", "has_attention"),
    [
        (examples.DEPENDENCY, examples.FIRST_PROGRAM, True),
        (examples.ONE_FAMILY, examples.PLANNED_PROGRAM, False),
    ],
    ids=["default", "one_family"],
)
def test_a_project_that_depends_on_the_repository(user, manifest, program, has_attention):
    package = '[package]\nname = "app"\nedition = "2024"\n\n'
    user.save("Cargo.toml", package + manifest.replace("REPOSITORY_URL", repository()))
    user.save("src/main.rs", program)
    user.shell(f"CARGO_INCREMENTAL=0 cargo run --quiet --target-dir='{TARGET}/dependent'")
    assert (" attention v" in user.shell("cargo tree")) == has_attention
