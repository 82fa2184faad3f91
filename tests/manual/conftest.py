import os
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import ROOT, bundle
from examples import INSTALL


class User:
    """Someone with an empty folder, who types what the manual says."""

    def __init__(self, folder, **variables):
        self.folder = folder
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT / "ffi/python"), **variables}
        self.first = ""

    def save(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)

    def shell(self, commands):
        command = ["bash", "-ec", self.first + commands]
        return subprocess.check_output(command, cwd=self.folder, env=self.environment, text=True)

    def python(self, *blocks):
        self.save("example.py", "\n".join(blocks))
        return self.shell("python example.py")


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture
def user_in_checkout():
    return User(ROOT)


@pytest.fixture(scope="session")
def home_with_tree(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "dist").mkdir()
    (home / "dist" / bundle().name).symlink_to(bundle())
    assert "files match the manifest" in User(home, HOME=str(home)).shell(INSTALL)
    return home


@pytest.fixture
def user_with_tree(tmp_path, home_with_tree):
    user = User(tmp_path, HOME=str(home_with_tree))
    user.first = "source ~/ops/vendors/opwright/bin/set_env.bash\n"
    return user
