import contextlib
import subprocess
import sys

import pytest
import torch

from apl_gym.utils import determinism
from apl_gym.utils.determinism import deterministic_cuda

# In a process of its own, since torch remembers for good which of its two kinds of TF32 setting were used.
HOST = """
import torch
from apl_gym.utils import determinism

matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
is_new, conv = hasattr(cudnn, "conv"), getattr(cudnn, "conv", cudnn)

def settings():
    tf32 = [each.fp32_precision == "tf32" if is_new else each.allow_tf32 for each in (matmul, conv)]
    return torch.are_deterministic_algorithms_enabled(), cudnn.benchmark, *tf32

def check():
    before = settings()
    with determinism.deterministic_cuda():
        assert settings() == (True, False, False, False)
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert settings() == before

determinism._has_cuda = lambda: True
check()
assert cudnn.allow_tf32 and not matmul.allow_tf32
torch.set_float32_matmul_precision("high")
cudnn.benchmark = True
check()
assert settings() == (False, True, True, True) and torch.get_float32_matmul_precision() == "high"
if is_new:
    torch.set_float32_matmul_precision("highest")
    matmul.fp32_precision = "tf32"
    check()
"""


def test_tf32_and_timed_kernels_are_off_inside_whatever_the_host_program_chose_and_as_they_were_after():
    subprocess.run([sys.executable, "-c", HOST], check=True)


def test_blocks_that_overlap_as_threads_do_or_fail_restore_the_settings_once(monkeypatch):
    monkeypatch.setattr(determinism, "_has_cuda", lambda: True)
    with contextlib.ExitStack() as first, pytest.raises(KeyError):  # noqa: PT012
        first.enter_context(deterministic_cuda())
        with deterministic_cuda():
            first.close()
            assert torch.is_deterministic_algorithms_warn_only_enabled()
            raise KeyError
    assert (torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory) == (0, 1)
