"""Generated code and tuning results, kept on disk for every process."""

import functools
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from anynpu import settings


def stored(key: object, suffix: str, make: Callable[[], str]) -> Path:
    """The file for the repr of `key`. It appears by a rename, so it is never half written."""
    digest = hashlib.sha256(f"{_version()} {key!r}".encode()).hexdigest()
    file = settings.cache_dir() / "super-kernels" / f"{digest[:32]}{suffix}"
    if not file.exists():
        text = make()
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_text(text)
            draft.replace(file)
    return file


@functools.cache
def _version() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):  # operators' definitions too
        digest.update(source.read_bytes())
    return digest.hexdigest()
