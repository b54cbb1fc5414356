"""Generated code and tuning results, kept on disk for every process."""

import functools
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from anynpu import settings


def stored(key: object, suffix: str, make: Callable[[], str]) -> Path:
    """The file for the repr of `key`. Its name is its digest, so a damaged one is made again."""
    from torch._inductor import config

    whole_key = _version(), config.save_config_portable(), key
    folder = settings.cache_dir() / "super-kernels" / _digest(repr(whole_key).encode())
    for file in sorted(folder.glob(f"*{suffix}")):
        if file.stem == _digest(file.read_bytes()):
            return file
    content = make().encode()
    file = folder / f"{_digest(content)}{suffix}"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts, file.name)
        draft.write_bytes(content)
        return draft.replace(file)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.cache
def _version() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):  # operators' definitions too
        digest.update(source.read_bytes())
    return digest.hexdigest()
