"""The one place that tells PyTorch's versions apart."""

import torch

__version__ = "0.1.0"

OLDEST_TORCH = (2, 11)
NEWEST_TORCH = (2, 14)


def torch_version() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def packages_convert_enums() -> bool:
    """2.11 takes export's number for a dtype, layout or memory format as C++'s, which differs."""
    return torch_version() >= (2, 12)


def cpu_fusion_keeps_order() -> bool:
    """Before 2.13, a loop that Inductor reshapes to fuse it may overtake a read of its output."""
    return torch_version() >= (2, 13)


def check_torch() -> None:
    if not OLDEST_TORCH <= torch_version() <= NEWEST_TORCH:
        oldest, newest = ("{}.{}".format(*version) for version in (OLDEST_TORCH, NEWEST_TORCH))
        raise ImportError(
            f"anynpu {__version__} supports PyTorch {oldest} to {newest}, but {torch.__version__} "
            "is installed. Install a supported version, or set ANYNPU_ENGINE=off."
        )
