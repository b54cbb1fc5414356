import fcntl
import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Calls `make(folder, run)` for the first of pytest-xdist's workers that asks."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def build_once(name, make):
        folder = root / name

        def run(*command):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        folder.mkdir(exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "built").exists():
                make(folder, run)
                (folder / "built").touch()
        return folder

    return build_once
