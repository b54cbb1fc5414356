"""A run's results as pictures: one for each group of rows, with a panel for each row."""

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import table

_OURS, _PEER, _TARGET = "#2b6cb0", "#a0aec0", "#c53030"
_CURVES_ACROSS = 3
# Text stays text and identifiers are fixed, so the same results give the same small file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "anynpu", "font.size": 9}


def draw(rows: list[dict], name: str, folder: Path) -> list[Path]:
    """One group's pictures: curves of the rows that have a size, and bars of the others."""
    pictures: dict[str, list[dict]] = {}
    for row in rows:
        if row["verdict"] != "failed":
            pictures.setdefault(name + ("-by-size" if row.get("point") else ""), []).append(row)
    paths = []
    for stem, drawn in pictures.items():
        paths.append(folder / f"{stem}.svg")
        with matplotlib.rc_context(_STYLE):
            picture = _curves(drawn) if drawn[0].get("point") else _bars(drawn)
            picture.savefig(paths[-1], metadata={"Date": None})
    return paths


def _bars(rows: list[dict]) -> Figure:
    heights = [0.35 + 0.25 * len(row["sides"]) for row in rows]
    picture = Figure(figsize=(8, sum(heights)), layout="constrained")
    panels = picture.subplots(len(rows), squeeze=False, height_ratios=heights)
    for panel, row in zip(panels.flat, rows, strict=True):
        _draw_row(panel, row)
    return picture


def _curves(rows: list[dict]) -> Figure:
    curves: dict[str, list[dict]] = {}
    for row in rows:
        curves.setdefault(row["point"][0], []).append(row)
    lines = math.ceil(len(curves) / _CURVES_ACROSS)
    picture = Figure(figsize=(9, 0.3 + 2 * lines), layout="constrained")
    for number, (title, points) in enumerate(curves.items(), start=1):
        panel = picture.add_subplot(lines, _CURVES_ACROSS, number, xlabel="n", ylabel="µs")
        sizes = [row["point"][1] for row in points]
        for place, side in enumerate(points[0]["sides"]):
            times = [row["sides"][place]["median"] * 1e6 for row in points]
            style = {"color": _PEER, "linestyle": "-" if place % 2 else "--"} if place else {}
            panel.loglog(sizes, times, marker=".", label=side["label"], zorder=9 - place, **style)
        panel.set_title(title, loc="left", fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
    picture.legend(*panel.get_legend_handles_labels(), loc="outside upper left", ncols=3)
    return picture


def _draw_row(panel: Axes, row: dict) -> None:
    for place, side in enumerate(row["sides"]):
        median, (low, high) = side["median"], side["quartiles"]
        whiskers = [[max(median - low, 0)], [max(high - median, 0)]]
        panel.barh(place, median, xerr=whiskers, color=_PEER if place else _OURS)
        text = table.quantity(median, row["unit"])
        panel.text(1.01, place, text, va="center", transform=panel.get_yaxis_transform())
    for limit in _limits(row):
        panel.axvline(limit, color=_TARGET, linestyle="--")
    figure = table.figure(row, row["figure"]["median"])
    panel.set_title(f"{row['title']}: {figure}", loc="left", fontsize="medium")
    panel.set_yticks(range(len(row["sides"])), [side["label"] for side in row["sides"]])
    panel.set_xticks([])
    panel.invert_yaxis()
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def _limits(row: dict) -> list[float]:
    """Where our bar would end if it just met the target."""
    target = row["target"]
    peer = next((side["median"] for side in row["sides"] if side["label"] == row["peer"]), None)
    limit = {
        "ratio": lambda bound: peer * bound,
        "speedup": lambda bound: peer / bound,
        "excess": lambda bound: peer + bound,
        "absolute": lambda bound: bound,
    }[target["figure"]]
    return [limit(bound) for bound in (target["at_most"], target["at_least"]) if bound is not None]
