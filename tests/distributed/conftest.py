import pytest

import anynpu

from .ranks import Ranks

# A lone rank has its GPU to itself, so it is on NCCL even where the machine has only one.
WORLDS = {"2-ranks": (2, False), "3-ranks": (3, False), "nccl-1": (1, False), "nccl-2": (2, True)}


def pytest_generate_tests(metafunc):
    if "ranks" in metafunc.fixturenames:
        long, on_gpu = metafunc.config.getoption("--long"), anynpu.engine_name() == "cuda"
        wanted = {"2-ranks": True, "3-ranks": long, "nccl-1": on_gpu, "nccl-2": long and on_gpu}
        names = [name for name in WORLDS if wanted[name]]
        metafunc.parametrize("ranks", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def ranks(request, tmp_path_factory):
    size, force_nccl = WORLDS[request.param]
    started = Ranks(size, tmp_path_factory, force_nccl=force_nccl)
    yield started
    started.kill()


@pytest.fixture
def several(ranks):
    if ranks.size == 1:
        pytest.skip("needs a second rank")
