import pytest
import torch
from torch._inductor import config


@pytest.fixture(autouse=True)
def fresh_compiler_with_two_threads():
    """The suite runs on one thread, for which the cpu engine has nothing to choose between."""
    torch._dynamo.reset()
    with config.patch({"cpp.threads": 2}):
        yield
