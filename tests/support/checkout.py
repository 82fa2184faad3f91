"""The checkout and what has been built from it."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")

_scratch = tempfile.TemporaryDirectory()


def output(*command, **variables):
    return subprocess.check_output(command, cwd=ROOT, env={**os.environ, **variables}, text=True)


def bundle():
    """The bundle of every operator, which the tests in tests/tests/bundle leave behind."""
    return max(TARGET.glob("tmp/full/*.run"), key=os.path.getmtime)


@functools.cache
def repository():
    """The URL of a repository of the working tree, so that what is tested is what would be committed."""
    folder = Path(_scratch.name, "repository")
    for name in output("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "--all"), (*identity, "commit", "--message", "Test")):
        output("git", "-C", folder, *command)
    return folder.as_uri()
