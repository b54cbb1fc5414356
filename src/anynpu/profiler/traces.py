"""Edits a Chrome trace that PyTorch has written."""

import contextlib
import gzip
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# PyTorch's writer does not escape quotes, and calls a label that is not printable ASCII "unknown".
_SPOILT = re.compile(r'[^ -~]|["\\]')
_LABEL = re.compile(r'("cat": "(?:gpu_)?user_annotation",\s*"name": )"(.*)"(,\s*"pid":)')


def spoilt_labels(kineto_events: Iterable[Any]) -> dict[int, str]:
    """The labels of `mstx` and `record_function` that the trace has wrong, by their ids."""
    labels = (event for event in kineto_events if event.is_user_annotation())
    return {each.correlation_id(): each.name() for each in labels if _SPOILT.search(each.name())}


@contextlib.contextmanager
def edited(path: str, labels: Mapping[int, str]) -> Iterator[list[dict[str, Any]]]:
    """Gives the events, with those labels put right, and writes them back."""
    opener = gzip.open if path.endswith(".gz") else open
    with opener(path, "rt", encoding="utf-8", errors="replace") as file:
        trace = json.loads(_LABEL.sub(lambda m: m[1] + json.dumps(m[2]) + m[3], file.read()))
    for event in trace["traceEvents"]:
        if event.get("cat", "").endswith("user_annotation"):
            event["name"] = labels.get(event["args"].get("External id"), event["name"])
    yield trace["traceEvents"]
    with opener(path, "wt") as file:
        json.dump(trace, file)
