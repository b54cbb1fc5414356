"""The examples, run as their users run them, with no network."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anynpu

DEMO = Path(__file__).parents[1] / "examples/generate.py"


@pytest.fixture(scope="module")
def demo():
    spec = importlib.util.spec_from_file_location("generate", DEMO)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run_here(demo, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [DEMO.name, "--tokens=4", *map(str, arguments)])
        demo.main()

    return run


def test_random_weights_run_eager_and_compiled_with_no_network(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TORCH_LOGS": "graph_code"}
    done = subprocess.run(
        [sys.executable, DEMO, "--random-weights", "--tokens=4"],
        env=os.environ | offline,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert f"Engine: {anynpu.engine_name()}" in done.stdout
    for label in ("npu eager", "npu compiled"):
        assert re.search(rf"{label} +[\d.]+ tokens/s, same tokens", done.stdout)
    assert done.stderr.count("TRACED GRAPH") == 1, "one graph should serve every decode step"


def test_a_model_loads_from_a_folder(demo, run_here, tmp_path, capsys):
    model, tokenizer = demo.make_untrained()
    tokenizer.chat_template = "Question: {{ messages[0].content }} Answer:"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    run_here("--model", tmp_path, "--no-compile")
    assert "same tokens" in capsys.readouterr().out


def test_a_folder_with_no_model_is_named(run_here, tmp_path):
    with pytest.raises(SystemExit, match=f"Cannot load {re.escape(str(tmp_path))}"):
        run_here("--model", tmp_path)


@pytest.mark.parametrize("factor", [-1, 1.01], ids=["other tokens", "other logits"])
def test_a_wrong_result_on_npu_fails_the_demo(run_here, factor):
    def spoil(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and output.device.type == "npu":
            return output * factor

    with (
        torch.nn.modules.module.register_module_forward_hook(spoil),
        pytest.raises(SystemExit, match="npu eager differs from the plain engine"),
    ):
        run_here("--random-weights", "--no-compile")


def test_replay_first_checks_itself(capsys, monkeypatch):
    example = str(DEMO.with_name("replay_first.py"))
    runpy.run_path(example, run_name="__main__")
    assert capsys.readouterr().out.count("the replay equals eager") == 8

    monkeypatch.setattr(torch.npu, "graph_task_update_begin", lambda stream, handle: None)
    monkeypatch.setattr(torch.npu, "graph_task_update_end", lambda stream: None)
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(example, run_name="__main__")
