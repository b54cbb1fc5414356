"""Questions about CANN, the toolkit of a real card. anynpu answers as the release it follows."""

_CANN_VERSION = "9.1.0"


def get_cann_version(module: str = "CANN") -> str:
    return _CANN_VERSION


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return _release(get_cann_version(module)) >= _release(version)


def _release(version: str) -> tuple[int, ...]:
    """Candidates and previews ("8.2.RC1", "8.1.T5") count as their first two numbers."""
    parts = version.split(".")
    if len(parts) < 2 or not (parts[0].isdecimal() and parts[1].isdecimal()):
        raise ValueError(f"A CANN version looks like 8.2.0 or 8.2.RC1, but got {version!r}")
    return tuple(int(part) for part in parts[:3] if part.isdecimal())
