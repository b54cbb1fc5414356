"""What the tests of resident kernels share."""

SMALL = {"layers": 2, "width": 128, "heads": 4, "kv_heads": 2, "mlp_width": 208, "vocabulary": 150}


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
