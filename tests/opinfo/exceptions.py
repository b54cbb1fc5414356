"""Every place where the sweep accepts a difference from the plain engine, and why."""

from dataclasses import dataclass

# They return uninitialised memory, so everything but their values is compared.
UNDEFINED_VALUES = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}


@dataclass(frozen=True)
class Known:
    """The sweep fails if none of these variants differs any longer. Other variants must match."""

    reason: str
    variants: tuple[str, ...] = ("eager", "noncontiguous", "held", "in_place", "out")
    engines: tuple[str, ...] = ("cpu", "cuda")
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "int64")


KNOWN_DIFFERENCES: dict[str, Known] = {}


def known_difference(name, dtype, engine):
    known = KNOWN_DIFFERENCES.get(name)
    return known if known and engine in known.engines and dtype in known.dtypes else None
