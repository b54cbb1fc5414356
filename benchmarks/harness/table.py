"""A run's results as Markdown."""

# ruff: noqa: RUF001

import math

_HEADER = ("Row", "Work", "Ours", "Peers", "Figure", "Middle half", "Target", "Verdict")
_PREFIXES = dict(enumerate(("n", "µ", "m", "", "k", "M", "G", "T", "P"), start=-3))


def markdown(run: dict) -> str:
    return f"{heading(run)}\n{grid(run['rows'])}"


def heading(run: dict) -> str:
    machine = ", ".join(f"{name}: {value}" for name, value in run["machine"].items())
    caution = "This was a quick run, so its figures mean nothing.\n" if run["quick"] else ""
    return f"{machine}.\n{caution}"


def grid(rows: list[dict]) -> str:
    lines = [_HEADER, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def quantity(value: float, unit: str) -> str:
    """Three digits and an SI prefix, such as "1.25 µs"."""
    value = float(f"{value:.3g}")
    if unit == "%" or value == 0:
        return f"{value:g} {unit}"
    power = min(max(math.floor(math.log10(abs(value)) / 3), min(_PREFIXES)), max(_PREFIXES))
    return f"{value / 1000**power:.3g} {_PREFIXES[power]}{unit}"


def figure(row: dict, value: float) -> str:
    """A value of the row's figure, with its unit."""
    if row["target"]["figure"] in ("ratio", "speedup"):
        return f"{value:.2f}×"
    return quantity(value, row["unit"])


def _cells(row: dict) -> tuple[str, ...]:
    if row["verdict"] == "failed":
        return (row["name"], row["title"], "", "", "", "", _target(row), "failed")
    ours, *peers = row["sides"]
    return (
        row["name"],
        row["title"],
        _measured(row, ours),
        "; ".join(f"{peer['label']} {_measured(row, peer)}" for peer in peers),
        figure(row, row["figure"]["median"]),
        " to ".join(figure(row, quartile) for quartile in row["figure"]["quartiles"]),
        _target(row),
        row["verdict"],
    )


def _measured(row: dict, side: dict) -> str:
    text = quantity(side["median"], row["unit"])
    if rate := side.get("rate"):
        share = f", {rate['share_of_peak']:.0%} of peak" if "share_of_peak" in rate else ""
        text += f" ({quantity(rate['value'], rate['unit'])}{share})"
    return text


def _target(row: dict) -> str:
    target = row["target"]
    suffix = {"speedup": " as fast", "excess": " more"}.get(target["figure"], "")
    return ", ".join(
        f"{bound.replace('_', ' ')} {figure(row, target[bound])}{suffix}"
        for bound in ("at_least", "at_most")
        if target[bound] is not None
    )
