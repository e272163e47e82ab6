"""The folder of compiled kernels."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

from reverie.compile import cache, machine
from reverie.compile.machine import Machine, host
from reverie.compile.program import Program

X = torch.linspace(-2, 2, 40).view(5, 8)
SCRIPT = """
import torch
from reverie.compile.program import Program
x = torch.arange(12.0).view(3, 4)
for size in range(1, 20):
    assert Program(lambda: (x.repeat(size, 1) @ x.T).sum()).run() == size * 1134
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REVERIE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def run_anew(factor=2.0):
    """As a new process would. Returns how many times it compiled."""
    fresh = Machine(host().processor)
    texts, compile_text = [], fresh.compile
    fresh.compile = lambda text: texts.append(text) or compile_text(text)
    result = Program(lambda: (X * factor).tanh() @ X.T, fresh).run()
    torch.testing.assert_close(result, (X * factor).tanh() @ X.T)
    return len(texts)


def test_a_second_process_compiles_nothing_even_with_other_hyperparameters(folder):
    assert run_anew() == len(list(folder.iterdir())) == 3
    assert run_anew() == run_anew(factor=0.3) == 0
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage", [lambda code: b"", lambda code: code[:-9], lambda code: code[:200] + b"\xff" * 8 + code[208:]]
)
def test_a_damaged_file_is_rebuilt(damage, folder):
    run_anew()
    for file in folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert [run_anew(), run_anew()] == [3, 0]


def test_a_file_under_anothers_name_is_not_run(folder):
    run_anew()
    first, second, _ = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert run_anew() == 1


def test_a_folder_that_cannot_be_written_is_done_without(folder):
    folder.parent.write_text("a file is in the way")
    assert [run_anew(), run_anew()] == [3, 3]


def test_the_files_that_were_used_longest_ago_go_first(folder, monkeypatch):
    for number in range(6):
        cache.write(str(number), b"code")
        os.utime(folder / f"{number}.kernel", (number, number))
    (folder / "notes.txt").write_text("not ours")
    assert cache.read("0") == b"code"
    monkeypatch.setattr(cache, "MOST_BYTES", 3 * cache.BLOCK_BYTES)
    cache.trim()
    assert {file.name for file in folder.iterdir()} == {"0.kernel", "4.kernel", "5.kernel", "notes.txt"}


def test_compiling_keeps_the_folder_within_its_bound(folder, monkeypatch):
    for number in range(6):
        cache.write(str(number), b"code")
    monkeypatch.setattr(cache, "MOST_BYTES", cache.BLOCK_BYTES)
    run_anew()
    assert len(list(folder.iterdir())) <= 3


@pytest.mark.long
def test_processes_fill_one_folder_at_once(folder):
    processes = [subprocess.Popen([sys.executable, "-c", SCRIPT]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert all(cache.read(file.stem) for file in folder.iterdir())


def test_a_process_frees_the_code_that_no_program_uses(monkeypatch):
    monkeypatch.setattr(machine, "MOST_KERNELS", 0)
    program = Program(lambda: X.exp())
    used = weakref.ref(Program(lambda: X.cos()).machine)
    assert host() is not program.machine
    gc.collect()
    assert used() is None
    torch.testing.assert_close(program.run(), X.exp())
