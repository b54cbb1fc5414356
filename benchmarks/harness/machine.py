"""The hardware and the versions that a result was measured on."""

import os
import platform

import torch


def describe() -> dict[str, str | int]:
    """Call this in a process that has npu."""
    import anynpu

    machine = {
        "engine": anynpu.engine_name(),
        "processor": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "anynpu": anynpu.__version__,
        "PyTorch": str(torch.__version__),
        "Python": platform.python_version(),
    }
    if machine["engine"] == "cuda":
        import triton

        machine |= {
            "GPU": torch.cuda.get_device_name(),
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version(),
            "Triton": triton.__version__,
        }
    return machine
