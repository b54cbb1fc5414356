"""A kernel's winners and their times, kept in Inductor's cache folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch._inductor import config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.runtime_utils import cache_dir

from anynpu.compiler.groups.cuda.description import Description, label
from anynpu.compiler.groups.features import Feature
from anynpu.compiler.groups.report import Outcome

Record = dict[int, Outcome]

# What this process is using, which includes guesses that are not worth keeping.
_in_use: dict[str, Record] = {}


def read(description: Description) -> Record | None:
    """None also if the file is damaged."""
    if not _is_caching():
        return None
    try:
        stored = json.loads(_path(description).read_text())
        record = {}
        for group, (candidates, _) in description.groups.items():
            winner, times = stored[str(group)]
            if not candidates.keys() >= {winner, *times}:
                return None
            record[group] = Outcome(winner, {name: float(times[name]) for name in times})
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return record


def write(description: Description, record: Record) -> None:
    if _is_caching():
        write_atomic(str(_path(description)), json.dumps(record), make_dirs=True)


def note_in_use(description: Description, record: Record) -> None:
    _in_use[description.key] = record


class Reported(NamedTuple):
    description: Description

    @property
    def features(self) -> list[Feature]:
        return self.description.features

    def outcomes(self) -> Mapping[int, Outcome]:
        record = _in_use.get(self.description.key) or read(self.description) or {}
        labels = {name: label(config) for name, config in self.description.variants.items()}
        return {
            group: Outcome(labels[winner], {labels[name]: times[name] for name in times})
            for group, (winner, times) in record.items()
        }


def _is_caching() -> bool:
    return config.autotune_local_cache and not config.force_disable_caches


def _path(description: Description) -> Path:
    return Path(cache_dir(), "anynpu_shape_groups", f"{description.key}.json")
