"""The `anynpu` command, through its entry point."""

import re

import pytest
import torch

import anynpu
from anynpu import cli, engines, settings
from anynpu.native import prebuilt


@pytest.fixture
def info(run_python):
    def run(prelude="", **variables):
        code = (
            f"{prelude}\nimport sys, _anynpu_entry\nsys.argv[1:] = ['info']\n_anynpu_entry.main()"
        )
        done = run_python(code, check=False, **variables)
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout

    return run


def rows(output, label):
    return re.findall(rf"^{label} +(.*)", output, re.MULTILINE)


def test_a_working_installation(info):
    status, output = info(ANYNPU_DEVICE_COUNT=3, ANYNPU_ENGINE=anynpu.engine_name())
    assert status == 0, output
    assert rows(output, "anynpu") == [anynpu.__version__]
    assert rows(output, "PyTorch") == [torch.__version__]
    assert rows(output, "Engine")[0].startswith(f"{anynpu.engine_name()} (ANYNPU_ENGINE=")
    assert rows(output, "Cache") == [str(settings.cache_dir())]
    assert re.search(r": .*\d+\.\d+", rows(output, "Compiler")[0])
    devices = rows(output, r"npu:\d")
    assert len(devices) == 3 and devices[0].startswith(torch.npu.get_device_name(0))


def test_auto_says_why_it_chose_the_cpu(info):
    status, output = info(ANYNPU_ENGINE=None, CUDA_VISIBLE_DEVICES="")
    reason = engines.why_unusable() or "no GPU is visible"
    assert (status, rows(output, "Engine")) == (0, [f"cpu (chosen because {reason})"])


def test_every_problem_is_named_in_one_run(info):
    status, output = info(
        "import os, torch; torch.__version__ = '2.9.0'; os.environ['ANYNPU_ENGINE'] = 'cuda'",
        ANYNPU_ENGINE=None,
        CUDA_VISIBLE_DEVICES="",
        CXX="no-such-compiler",
        ANYNPU_DEVICE_COUNT="many",
    )
    assert status == 1
    causes = [
        "2.9.0",
        "'no-such-compiler'",
        "ANYNPU_ENGINE=cuda, but",
        "ANYNPU_DEVICE_COUNT='many'",
    ]
    for cause, problem in zip(causes, rows(output, "Problem"), strict=True):
        assert cause in problem


def test_a_feature_that_does_not_fit_this_pytorch_is_named(info):
    prelude = """
import os
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch._functorch.partitioners as partitioners
partitioners.has_recomputable_rng_ops = lambda graph, strictly: False"""
    status, output = info(prelude)
    assert status == 1 and rows(output, "npu:0")
    (problem,) = rows(output, "Problem")
    assert "recomputation is off" in problem and "takes (graph, strictly)" in problem


def test_a_cache_that_cannot_be_written(info, tmp_path):
    (tmp_path / "file").touch()
    status, output = info(
        "import tests.native.no_binaries", ANYNPU_CACHE_DIR=tmp_path / "file/cache"
    )
    assert status == 1
    assert "Set ANYNPU_CACHE_DIR" in rows(output, "Problem")[0]


@pytest.mark.parametrize(
    ("name", "value", "status", "text"),
    [
        ("ANYNPU_ENGINE", "tpu", 1, "ANYNPU_ENGINE='tpu': it must be one of"),
        ("ANYNPU_ENGINE", "off", 0, "there is no npu device"),
        ("CXX", "false", 1, "false does not run"),
    ],
)
def test_settings(name, value, status, text, monkeypatch, capsys):
    monkeypatch.setenv(name, value)
    assert cli.main(["info"]) == status
    output = capsys.readouterr().out
    assert text in output and "npu:0" not in output


@pytest.mark.parametrize("arguments", [[], ["nonsense"]])
def test_a_missing_or_unknown_command_prints_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "usage: anynpu" in capsys.readouterr().err


def test_cmake_prefix_says_why_there_is_no_core(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(prebuilt, "FOLDER", tmp_path / "binaries")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli.main(["cmake-prefix"]) == 1
    printed = capsys.readouterr()
    assert not printed.out and "'no-such-compiler' was not found" in printed.err
