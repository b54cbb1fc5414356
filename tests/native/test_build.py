"""The build on first use, with a shell script for a compiler."""

import dataclasses
import itertools
import os
import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from anynpu.native import build, core, prebuilt
from anynpu.ops.core import cpp

# It logs each call, waits while `pause` exists, and makes the file after -o.
COMPILER = """#!/bin/sh
here=$(dirname "$0")
echo "$@" >> "$here/calls"
while [ -e "$here/pause" ]; do sleep 0.02; done
if [ -e "$here/broken" ]; then echo "error: a complaint"; exit 1; fi
while [ $# -gt 1 ]; do
  if [ "$1" = -o ]; then echo built > "$2"; fi
  shift
done
"""
LIBRARIES = {"libtorch_npu.so", "_core.so", "checksums"}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "a cache"


@pytest.fixture(autouse=True)
def compiler(tmp_path, monkeypatch):
    script = tmp_path / "compiler"
    script.write_text(COMPILER)
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setattr(prebuilt, "FOLDER", tmp_path / "binaries")
    yield script
    (tmp_path / "pause").unlink(missing_ok=True)


@pytest.fixture
def binaries(tmp_path, monkeypatch):
    """The core as a binary wheel has it, on a machine with no compiler."""
    build.prebuild(core.LIBRARY, tmp_path / "the builder's cache", prebuilt.FOLDER)
    monkeypatch.setenv("CXX", "no-such-compiler")
    (folder,) = prebuilt.FOLDER.iterdir()
    return folder


def count_builds(tmp_path):
    return (tmp_path / "calls").read_text().count("-soname")


def folders_in(cache):
    return [path for path in cache.iterdir() if path.is_dir()]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_core_is_built_once_with_a_progress_line(cache, tmp_path, capsys):
    folder = build.ensure_built(core.LIBRARY, cache)
    assert "building the native core" in capsys.readouterr().err
    assert build.ensure_built(core.LIBRARY, cache) == folder and not capsys.readouterr().err
    assert set(os.listdir(folder)) == LIBRARIES and count_builds(tmp_path) == 1


def test_pytorch_the_compiler_and_the_source_each_select_a_build(
    cache, compiler, tmp_path, monkeypatch
):
    header = tmp_path / "csrc" / "a.h"
    header.parent.mkdir()
    library = dataclasses.replace(core.LIBRARY, sources=header.parent)
    folders = set()
    for change in (
        lambda: header.write_text("int a;"),
        lambda: header.write_text("int b;"),
        lambda: compiler.write_text(COMPILER + "\n"),
        lambda: monkeypatch.setenv("CXX", f"{compiler} -g"),
        lambda: monkeypatch.setattr(torch, "__version__", "2.12.99"),
    ):
        change()
        folders.add(build.build_folder(library, cache, build.Compiler.find()))
    assert len(folders) == 5


def test_the_kernels_are_built_for_each_instruction_set_apart(cache, tmp_path, monkeypatch):
    folders = set()
    for capability, flag in (("DEFAULT", "-fopenmp"), ("AVX2", "-mavx2"), ("AVX512", "-mavx512f")):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=capability: name)
        folders.add(build.ensure_built(cpp.library(), cache))
        calls = (tmp_path / "calls").read_text()
        assert flag in calls and ("-mavx512" in calls) == (capability == "AVX512")
    assert len(folders) == 3


def test_concurrent_first_uses_share_one_build(cache, tmp_path, capsys):
    (tmp_path / "pause").touch()
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(build.ensure_built, core.LIBRARY, cache)
        try:
            wait_for((tmp_path / "calls").exists)
            second = threads.submit(build.ensure_built, core.LIBRARY, cache)
            wait_for(lambda: "waiting for another process" in capsys.readouterr().err)
        finally:
            (tmp_path / "pause").unlink()
    assert first.result() == second.result() and count_builds(tmp_path) == 1


def test_a_killed_build_harms_no_later_one(cache, tmp_path):
    (tmp_path / "pause").touch()
    with subprocess.Popen(
        [sys.executable, "-c", "import tests.native.no_binaries, torch_npu"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "ANYNPU_CACHE_DIR": str(cache)},
    ) as process:
        try:
            wait_for((tmp_path / "calls").exists)
        finally:
            process.kill()
    assert len(folders_in(cache)) == 1
    (tmp_path / "pause").unlink()
    folder = build.ensure_built(core.LIBRARY, cache)
    assert folders_in(cache) == [folder] and set(os.listdir(folder)) == LIBRARIES


def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(cache, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(build.BuildError, match="error: a complaint"):
        build.ensure_built(core.LIBRARY, cache)
    assert folders_in(cache) == []
    (tmp_path / "broken").unlink()
    assert set(os.listdir(build.ensure_built(core.LIBRARY, cache))) == LIBRARIES


def test_a_build_that_lost_a_file_is_made_again(cache):
    (build.ensure_built(core.LIBRARY, cache) / "libtorch_npu.so").unlink()
    assert set(os.listdir(build.ensure_built(core.LIBRARY, cache))) == LIBRARIES


@pytest.mark.parametrize("remains", [b"", b"bui", b"\0" * 6], ids=["empty", "cut", "zeroed"])
def test_a_damaged_library_is_made_again(cache, remains):
    (library := build.ensure_built(core.LIBRARY, cache) / "_core.so").write_bytes(remains)
    build.ensure_built(core.LIBRARY, cache)
    assert library.read_bytes() == b"built\n"


def test_a_cache_that_cannot_be_written_names_the_setting(cache):
    cache.touch()
    with pytest.raises(build.BuildError, match="Set ANYNPU_CACHE_DIR"):
        build.ensure_built(core.LIBRARY, cache)


def test_missing_python_headers_name_the_package(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(build.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(build.BuildError, match="python3-dev"):
        build.ensure_built(core.LIBRARY, cache)


def test_binaries_need_no_compiler_and_no_cache(binaries, cache):
    assert build.ensure_built(core.LIBRARY, cache) == binaries and not cache.exists()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="others have one instruction set")
def test_binaries_serve_every_instruction_set(cache, monkeypatch):
    for library in cpp.libraries():
        build.prebuild(library, cache, prebuilt.FOLDER)
    monkeypatch.setenv("CXX", "no-such-compiler")
    folders = set()
    for capability, has_bf16 in itertools.product(("DEFAULT", "AVX2", "AVX512"), (False, True)):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda x=capability: x)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda x=has_bf16: {"avx512_bf16": x})
        folders.add(build.ensure_built(cpp.library(), cache))
    assert folders == set(prebuilt.FOLDER.iterdir()) and len(folders) == 4


@pytest.mark.parametrize(
    "reason",
    ["are for PyTorch .*, not 2.12.99", "need newer .* with GLIBC_9.9", "are damaged"],
)
def test_binaries_that_do_not_fit_give_way_to_a_build(
    reason, binaries, cache, compiler, tmp_path, monkeypatch, capsys
):
    if "PyTorch" in reason:
        monkeypatch.setattr(torch, "__version__", "2.12.99")
    elif "GLIBC" in reason:
        (tmp_path / "library").write_bytes(b"\0GLIBC_2.17\0GLIBCXX_3.4.21\0GLIBC_9.9\0")
        prebuilt.add(binaries.name, [tmp_path / "library"], prebuilt.FOLDER)
    else:
        (binaries / "_core.so").write_text("cut")
    with pytest.raises(build.BuildError, match=f"{reason}. The C.. compiler .* was not found"):
        build.ensure_built(core.LIBRARY, cache)
    monkeypatch.setenv("CXX", str(compiler))
    assert build.ensure_built(core.LIBRARY, cache).parent == cache
    assert re.search(reason, capsys.readouterr().err)


def test_binaries_of_other_source_are_not_used(binaries, tmp_path):
    (tmp_path / "a.h").write_text("int a;")
    edited = dataclasses.replace(core.LIBRARY, headers=(*core.LIBRARY.headers, tmp_path))
    assert build.find_prebuilt(core.LIBRARY) and not build.find_prebuilt(edited)
