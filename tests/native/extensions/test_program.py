"""C++ programs with no Python, built with the CMake package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anynpu
from anynpu import engines
from anynpu.native import build, core

HERE = Path(__file__).parent
PRINT_PREFIX = "import sys, _anynpu_entry; sys.argv[1:] = ['cmake-prefix']; _anynpu_entry.main()"


@pytest.fixture(scope="module")
def start(build_once):
    """Runs a program, with keywords for environment variables, and returns how it ended."""
    if not shutil.which("cmake"):
        pytest.skip("needs CMake")

    def make(folder, run):
        prefix = run(sys.executable, "-c", PRINT_PREFIX).strip()
        run("cmake", "-S", HERE, "-B", ".", f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", ".")

    folder = build_once("programs", make)

    def start(name, *arguments, **variables):
        # Only a build with AddressSanitizer reads this. See tests/native/sanitizers/run.
        variables = {**os.environ, "ASAN_OPTIONS": "detect_leaks=1", **variables}
        command = [folder / name, *arguments]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)

    return start


def output_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


def test_the_c_interface(start):
    names = re.findall(r"^CHECK_THAT\((\w+)\)", (HERE / "checks.h").read_text(), re.MULTILINE)
    assert output_of(start("program")) == sorted(names)


def test_a_model_trains_between_init_and_finalize(start):
    assert output_of(start("program", "train")) == []


def test_linking_the_target_is_enough(start):
    assert output_of(start("plain")) == ["npu:0", "12"]


def test_the_defaults_are_pythons(start):
    engine = engines.choose("auto")
    done = start("program", "describe", ANYNPU_ENGINE="", ANYNPU_DEVICE_COUNT="")
    assert output_of(done) == [str(engine.hardware_count()), engine.name]


def test_the_settings_apply(start):
    settings = {"ANYNPU_ENGINE": "cpu", "ANYNPU_DEVICE_COUNT": "5", "ANYNPU_STALL_TIMEOUT": "0.5"}
    assert output_of(start("program", "describe", **settings)) == ["5", "cpu"]
    done = start("program", "describe", **settings, ASCEND_RT_VISIBLE_DEVICES="4,1")
    assert output_of(done) == ["2", "cpu"]


@pytest.mark.parametrize(
    "setting",
    [
        "ANYNPU_ENGINE=off",
        "ANYNPU_ENGINE=cuda",
        "ANYNPU_ENGINE=tpu",
        "ANYNPU_DEVICE_COUNT=65",
        "ANYNPU_DEVICE_COUNT=1.5",
        "ANYNPU_STALL_TIMEOUT=nan",
    ],
)
def test_a_setting_that_gives_no_device_is_named_at_first_use(start, setting):
    name, value = setting.split("=")
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "ANYNPU_ENGINE": "auto"}
    done = start("program", "describe", **no_gpu | {name: value})
    assert done.returncode == 1, done.stderr
    assert re.match(rf"0\nerror: No npu device is visible.*{name}='?{value}", done.stdout)
    assert ("anynpu: no npu device" in done.stderr) == (value != "off")


@pytest.fixture
def run_embedded(run_python):
    """Runs Python as a program that links the library would: the library starts first."""
    names = ("libc10.so", "libtorch_cpu.so", "libtorch.so")
    libraries = [core.library_path(), *(build.TORCH_ROOT / "lib" / name for name in names)]
    preload = " ".join([os.environ.get("LD_PRELOAD", ""), *map(str, libraries)])
    # The processes that Python starts must not get the library too.
    prelude = "import os; del os.environ['LD_PRELOAD']\n"
    return lambda code: run_python(prelude + code, check=False, LD_PRELOAD=preload)


def test_python_adopts_the_device_of_the_program_that_starts_it(run_embedded):
    code = """
import ctypes
guard = ctypes.c_void_p()
assert ctypes.CDLL(None).aoti_torch_create_npu_guard(1, ctypes.byref(guard)) == 0
import anynpu, torch
x = torch.ones(2, device="npu", requires_grad=True)
x.square().sum().backward()
print(anynpu.engine_name(), x.device, x.grad.sum().item())
"""
    assert output_of(run_embedded(code)) == [anynpu.engine_name(), "npu:1", "4.0"]


def test_python_refuses_settings_that_changed_after_the_start(run_embedded):
    done = run_embedded("os.environ['ANYNPU_DEVICE_COUNT'] = '7'; import torch_npu")
    count = torch.npu.device_count()
    assert re.search(f"when it started, with {count} device.* now ask for 7 device", done.stderr)
