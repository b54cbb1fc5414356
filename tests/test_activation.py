"""Importing the package: the settings, and what stops it."""

import pytest

import anynpu
from anynpu import settings


def install_metadata(folder, name, entry_points=""):
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ANYNPU_ENGINE", "gpu"),
        ("ANYNPU_CHIP", "H100"),
        ("ANYNPU_DEVICE_COUNT", "0"),
        ("ANYNPU_DEVICE_COUNT", "1.5"),
        ("ANYNPU_DEVICE_COUNT", "256"),
        ("ANYNPU_STALL_TIMEOUT", "-1"),
        ("ANYNPU_STALL_TIMEOUT", "nan"),
        ("ANYNPU_STALL_TIMEOUT", "inf"),
        ("TASK_QUEUE_ENABLE", "3"),
        ("TORCH_TRANSFER_TO_NPU", "yes"),
    ],
)
def test_a_bad_setting_is_named_with_its_value(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(settings.SettingError, match=f"{name}='?{value}'?: "):
        settings.engine_choice()
        settings.read()


def test_an_empty_setting_means_its_default(monkeypatch, tmp_path):
    for name in ("ENGINE", "DEVICE_COUNT", "CHIP", "STALL_TIMEOUT", "CACHE_DIR"):
        monkeypatch.setenv(f"ANYNPU_{name}", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings.engine_choice() == "auto"
    assert settings.read() == settings.Settings(
        None, "Ascend910B3", 60, tmp_path / "anynpu", False, False
    )


def test_a_failed_import_leaves_pytorch_as_it_was_and_can_be_retried(run_python, tmp_path):
    install_metadata(tmp_path, "torch_npu")
    run_python(
        f"""
        import os, sys, pytest, tests.native.no_binaries, torch
        from unittest import mock

        def refused(cause, message):
            with cause, pytest.raises(Exception, match=message):
                import torch_npu
            assert not hasattr(torch, "npu") and not hasattr(torch.Tensor, "npu")

        def setting(**variables):
            return mock.patch.dict(os.environ, variables)

        refused(setting(ANYNPU_CHIP="H100"), "ANYNPU_CHIP='H100'")
        refused(setting(ANYNPU_ENGINE="cuda"), "ANYNPU_ENGINE=cuda, but .* ANYNPU_ENGINE=cpu")
        refused(setting(CXX="no-such-compiler"), "'no-such-compiler' was not found")
        refused(mock.patch("torch.__version__", "2.9.0"), "2.9.0 is installed")
        refused(mock.patch("sys.path", [*sys.path, {str(tmp_path)!r}]), "torch-npu 1.0 are both")

        with setting(ANYNPU_CHIP="Ascend910_9391"):
            import anynpu, torch_npu
        assert anynpu.engine_name() == "cpu" and torch.npu.device_count() == 1
        assert torch.npu.get_device_name().startswith("Ascend910_9391 ")
        assert torch.npu.get_soc_version() == 250
        assert torch.ones(2).npu().sum().item() == 2
        """,
        ANYNPU_ENGINE=None,
        ANYNPU_DEVICE_COUNT=None,
        CUDA_VISIBLE_DEVICES="",
    )


def test_another_out_of_tree_device_is_named(run_python):
    code = "import torch; torch.utils.rename_privateuse1_backend('other'); import torch_npu"
    assert "'other' has taken it" in run_python(code, check=False, ANYNPU_ENGINE=None).stderr


def test_off_registers_nothing_hides_from_probes_and_needs_no_compiler(run_python):
    run_python(
        """
        import importlib.util, pytest, torch, _anynpu_entry

        _anynpu_entry.autoload()  # as `import torch` does wherever anynpu is installed
        assert importlib.util.find_spec("torch_npu") is None
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("torch_npu")
        try:
            import torch_npu
        except ImportError:
            torch_npu = None
        assert torch_npu is None

        import anynpu, torch_npu

        assert anynpu.engine_name() == "off" and not hasattr(torch, "npu")
        assert not torch_npu.npu.is_available() and torch_npu.npu.device_count() == 0
        torch_npu.npu.manual_seed_all(0)
        torch_npu.npu.empty_cache()
        with pytest.raises(RuntimeError, match="ANYNPU_ENGINE=off"):
            torch_npu.npu.Stream()

        leaf = torch.ones((), device="cuda" if torch.cuda.is_available() else "cpu")
        (leaf.requires_grad_() * 2).backward()
        assert leaf.grad == 2
        """,
        ANYNPU_ENGINE="off",
        CXX="no-such-compiler",
    )


@pytest.mark.parametrize("engine", [None, anynpu.engine_name()])
def test_importing_torch_is_enough_only_if_an_engine_is_named(engine, run_python, tmp_path):
    install_metadata(tmp_path, "anynpu", "[torch.backends]\nanynpu = _anynpu_entry:autoload\n")
    code = f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        import torch
        print(hasattr(torch, "npu"))
        """
    assert run_python(code, ANYNPU_ENGINE=engine).stdout == f"{engine is not None}\n"
