import pytest

import anynpu
from opinfo.exceptions import known_difference
from opinfo.records import differences
from opinfo.worker import WorkerLost


def test_entry(entry, dtype, workers, request, record_property):
    record_property("opinfo_dtype", dtype)
    plain, npu = workers
    limit = request.config.getoption("samples")
    try:
        expected = plain.observe(entry, dtype, limit)
        if not expected.has_results():
            pytest.skip(f"the plain engine does not run this entry in {dtype}")
        found = npu.observe(entry, dtype, limit, expected.random)
    except WorkerLost as lost:
        raise pytest.fail.Exception(str(lost), pytrace=False) from None

    problems = list(differences(expected, found))
    known = known_difference(entry, dtype, anynpu.engine_name())
    unexpected = [(v, text) for v, text in problems if not known or v not in known.variants]
    if unexpected:
        first_of_each_variant = dict(reversed(unexpected))
        summary = f"{len(unexpected)} of {len(expected.runs)} runs differ"
        pytest.fail("\n".join([summary, *first_of_each_variant.values()]), pytrace=False)
    if known and not problems:
        pytest.fail("This entry matches now. Remove it from exceptions.py.", pytrace=False)
    if known:
        pytest.xfail(known.reason)
