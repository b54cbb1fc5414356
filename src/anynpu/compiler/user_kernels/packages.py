"""Has a package call `anynpu::launch_triton` through twins that leave its tensors as they are.

The core checks at loading that a twin's original exists, and passes on what the original raises.
"""

import dataclasses
import json

from anynpu.compiler.retarget import Needs
from anynpu.compiler.twins import Twin


def through_twins(calls: str | None, needs: Needs) -> tuple[str | None, Needs]:
    """`calls` is the JSON that lists the operators which the model calls through the dispatcher."""
    if not calls:
        return calls, needs
    parsed, twins = json.loads(calls), list(needs.twins)
    for call in (each["node"] for each in parsed["nodes"]):
        if call["target"] == "anynpu::launch_triton":
            count = sum(len(each["arg"].get("as_tensors", ())) for each in call["inputs"])
            twins.append(Twin("anynpu.launch_triton.default", (None,) * count))
            call["target"] = twins[-1].define().name()
    return json.dumps(parsed), dataclasses.replace(needs, twins=tuple(dict.fromkeys(twins)))
