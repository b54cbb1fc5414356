"""Writes results to a folder, and into the documentation's page."""

import json
import statistics
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.harness import plots, table

RESULTS_MARK = "<!-- The benchmark writes everything below this line. -->\n"
# The rows that open the page, in this order. Each is a pattern of "engine:row".
_HEADLINES = (
    "*:demo/generate",
    "cpu:super-kernel/decode",
    "cuda:decoding/*b-[18]",
    "*:llama-cpp/*",
    "cpu:narrow/train",
    "*:attention/prefill-*",
    "*:attention/decode-*",
    "cpu:triton/*",
    "*:graphs/small",
    "*:eager/decode",
)


def save(run: dict, folder: Path) -> Path:
    """Writes the JSON, the plots, and a table that shows them. Returns the JSON's path."""
    path = save_json(run, folder)
    path.with_suffix(".md").write_text(_section(run, folder, folder), encoding="utf-8")
    return path


def save_json(run: dict, folder: Path) -> Path:
    path = _json_path(run, folder)
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n")
    return path


def update_page(run: dict, page: Path) -> None:
    """Rewrites the page's results from the JSON files in the folder of the same name.

    The run's rows replace those of the same names. The others stay, each with its own machine.
    """
    if run["quick"]:
        raise ValueError("a quick run's figures mean nothing, so they cannot go into the docs")
    introduction, mark, _ = page.read_text(encoding="utf-8").partition(RESULTS_MARK)
    if not mark:
        raise ValueError(f"{page} lacks the line {RESULTS_MARK.strip()}")
    folder = page.with_suffix("")
    save_json(_with_earlier_rows(run, _json_path(run, folder)), folder)
    for plot in folder.glob("*.svg"):
        plot.unlink()
    runs = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    parts = ["## Headline figures\n"]
    parts += (part for run in runs for part in _headlines(run, folder))
    parts.append(_misses([row for run in runs for row in _with_machines(run)]))
    parts += (_section(run, folder, page.parent) for run in runs)
    page.write_text("\n".join([introduction + mark, *parts]), encoding="utf-8")


def _json_path(run: dict, folder: Path) -> Path:
    return folder / f"{run['machine']['engine']}.json"


def _with_earlier_rows(run: dict, path: Path) -> dict:
    earlier = json.loads(path.read_text()) if path.exists() else run
    rows = {row["name"]: row for row in _with_machines(earlier) + run["rows"]}
    return {**run, "rows": list(rows.values())}


def _with_machines(run: dict) -> list[dict]:
    return [{"machine": run["machine"], **row} for row in run["rows"]]


def _headlines(run: dict, folder: Path) -> list[str]:
    engine = run["machine"]["engine"]
    rows = [
        row
        for pattern in _HEADLINES
        for row in _with_machines(run)
        if fnmatch(f"{engine}:{row['name']}", pattern) and row["verdict"] != "failed"
    ]
    if not rows:
        return []
    usual = statistics.mode(map(table.hardware, rows))
    for row in rows:
        row.update(title=f"{table.group(row)}: {row['title']}", point=None)
        if table.hardware(row) != usual:
            row["title"] += f" (on {table.hardware(row)})"
    (plot,) = plots.draw(rows, f"{engine}-headlines", folder)
    return [f"On the `{engine}` engine, with {usual}:\n", _image(plot, folder.parent)]


def _misses(rows: list[dict]) -> str:
    judged = [row for row in rows if row["verdict"] != "no target"]
    missed = [row for row in judged if row["verdict"] != "met"]
    count = f"Of {len(judged)} rows with a target, {len(judged) - len(missed)} meet it."
    rest = f" These do not.\n\n{table.misses(missed)}" if missed else "\n"
    return f"## Misses\n\n{count}{rest}"


def _image(plot: Path, links_from: Path) -> str:
    return f"![{plot.stem}]({plot.relative_to(links_from)})\n"


def _section(run: dict, folder: Path, links_from: Path) -> str:
    engine = run["machine"]["engine"]
    groups: dict[str, list[dict]] = {}
    for row in _with_machines(run):
        groups.setdefault(table.group(row), []).append(row)

    def setup_of(row: dict) -> str:
        return table.heading(run | {"machine": row["machine"]})

    setups = list(dict.fromkeys(map(setup_of, _with_machines(run))))
    labels = [f"**Setup {n}.** " if len(setups) > 1 else "" for n in range(1, len(setups) + 1)]
    parts = [f"## The `{engine}` engine\n", *map(str.__add__, labels, setups)]
    for name, rows in groups.items():
        parts.append(f"### {engine}: {name}\n")
        for label, setup in zip(labels, setups, strict=True):
            if own := [row for row in rows if setup_of(row) == setup]:
                parts.append(f"{label.strip()}\n\n{table.grid(own)}".lstrip())
        parts += (_image(plot, links_from) for plot in plots.draw(rows, f"{engine}-{name}", folder))
    return "\n".join(parts)
