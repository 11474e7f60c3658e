import contextlib

import pytest
import torch

from apl_gym.utils import determinism
from apl_gym.utils.determinism import deterministic_cuda

MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn
IS_NEW = hasattr(CUDNN, "conv")


@pytest.fixture(autouse=True)
def with_cuda(monkeypatch):
    monkeypatch.setattr(determinism, "_has_cuda", lambda: True)
    yield
    torch.set_float32_matmul_precision("highest")


def settings():
    tf32 = [each.fp32_precision == "tf32" for each in (MATMUL, CUDNN.conv)] if IS_NEW else None
    return torch.are_deterministic_algorithms_enabled(), CUDNN.benchmark, tf32 or [MATMUL.allow_tf32, CUDNN.allow_tf32]


@pytest.mark.parametrize("by_new_setting", sorted({False, IS_NEW}))
def test_the_host_programs_tf32_and_timed_kernels_are_off_inside_and_back_after(monkeypatch, by_new_setting):
    monkeypatch.setattr(CUDNN, "benchmark", True)
    if by_new_setting:
        MATMUL.fp32_precision = "tf32"
    else:
        torch.set_float32_matmul_precision("high")
    with deterministic_cuda():
        assert settings() == (True, False, [False, False])
    assert settings() == (False, True, [True, True])
    assert by_new_setting or (torch.get_float32_matmul_precision(), CUDNN.allow_tf32) == ("high", True)


def test_blocks_that_overlap_as_threads_do_or_fail_restore_the_settings_once():
    with contextlib.ExitStack() as first, contextlib.suppress(KeyError):
        first.enter_context(deterministic_cuda())
        with deterministic_cuda():
            first.close()
            assert torch.is_deterministic_algorithms_warn_only_enabled()
            raise KeyError
    assert (torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory) == (0, 1)
