"""Makes a GPU repeat its results while apl-gym computes, and leaves torch's settings as they were afterwards.

On CUDA, sums into repeated indices (`scatter_add`, and the gradients of `gather` and `index_select`) come in any order,
cuDNN may choose its kernels by timing them, and convolutions round fp32 to TF32, which has three digits.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
import torch.utils.deterministic

# Torch's settings are the whole process's, so the first block to begin changes them and the last to end restores them.
_lock = threading.Lock()
_restore = contextlib.ExitStack()
_blocks = 0


@contextlib.contextmanager
def deterministic_cuda() -> Iterator[None]:
    """Use deterministic kernels and full fp32 in a block or a function, if the machine has a CUDA device.

    An operation without a deterministic kernel, as a plug-in may use, warns and still runs.
    """
    global _blocks
    if not _has_cuda():
        yield
        return
    try:
        with _lock:
            _blocks += 1
            if _blocks == 1:
                _change_settings()
        yield
    finally:
        with _lock:
            _blocks -= 1
            if _blocks == 0:
                _restore.close()


@functools.cache
def _has_cuda() -> bool:
    return torch.cuda.device_count() > 0  # unlike `is_available`, this leaves a forked child able to use CUDA


def _change_settings() -> None:
    if not torch.are_deterministic_algorithms_enabled():
        _restore.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True, warn_only=True)
        _set(torch.utils.deterministic, "fill_uninitialized_memory", False)  # it only costs time
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    _set(cudnn, "benchmark", False)
    # Since torch 2.9, reading the older setting raises if the program has used the newer.
    if hasattr(cudnn, "conv"):
        for backend in (matmul, cudnn.conv):
            if backend.fp32_precision == "tf32":
                _set(backend, "fp32_precision", "ieee")
    else:
        _set(cudnn, "allow_tf32", False)
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")


def _set(owner: object, name: str, value: object) -> None:
    _restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
