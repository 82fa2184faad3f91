"""That no example goes unnoticed, and no link leads nowhere."""

import re

from checkout import ROOT
from examples import BLOCKS, CLAIMED


def test_every_block_is_run_or_listed_as_not_run():
    doctests = (ROOT / "tests/src/lib.rs").read_text()
    is_doctest = {each for each in BLOCKS if each.language == "rust" and f'/{each.page}"' in doctests}
    assert not set(BLOCKS) - CLAIMED - is_doctest, "add these to tests/manual/examples.py"


def test_every_block_that_has_a_name_is_used():
    folder = ROOT / "tests/manual"
    tests = "".join(file.read_text() for file in folder.glob("*test*.py"))
    names = re.findall(r"\b[A-Z][A-Z_]*\b(?=[A-Z_, ]* = \(?block)", (folder / "examples.py").read_text())
    assert names and [name for name in names if not re.search(rf"\b{name}\b", tests)] == []


def test_the_guides_name_what_a_tensor_is_made_of():
    c, cpp = ((ROOT / f"docs/{language}-api.md").read_text() for language in ["c", "cpp"])
    tensors = (ROOT / "ffi/cpp/include/opwright/tensor.hpp").read_text()
    dtypes = re.findall(r"^    (\w+) = (ACL_\w+),$", tensors, flags=re.M)
    descriptors = (ROOT / "ffi/runtime/include/aclnn/acl_meta.h").read_text()
    arguments = re.findall(r"(\w+)[,)]", re.search(r"aclCreateTensor\(.*?\)", descriptors, flags=re.S)[0])
    assert len(dtypes) >= 9 and len(arguments) == 9
    assert [name for name in arguments + [constant for _, constant in dtypes] if f"`{name}`" not in c] == []
    assert [
        name for name in ["view_mut()"] + [f"DType::{name}" for name, _ in dtypes] if name not in cpp
    ] == []


def test_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), flags=re.M)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page} links to {file}#{anchor}"
