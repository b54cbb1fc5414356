"""What `debug_dump` says about a resident kernel."""

import torch
import torch.nn.functional as F

from ..fused import capture, optimize, randn, tasks


def test_it_says_why_a_product_is_not_taken():
    few, many, weights = (randn(rows, 16, dtype=torch.float16) for rows in (32, 33, 16))
    graph, _results = capture(lambda: (F.linear(few, weights), F.linear(many, weights)))
    optimize(graph)
    resident, other = (each["args"] for each in tasks(graph))
    assert resident["Ended Because"] == "aten::mm follows, and it has more than 32 rows"
    assert "Not Resident Because" not in resident
    assert other["Not Resident Because"] == "it has more than 32 rows"
