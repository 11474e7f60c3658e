"""Sharing a machine's GPUs among its worker processes, which know nothing of each other."""

import contextlib
import functools
import itertools
import socket

import torch

from apl_gym.errors import InputError
from apl_gym.utils.files import cache_error, cache_folder, file_lock

_held_until_exit = contextlib.ExitStack()


def take_own_gpu(device: str) -> None:
    """Make "cuda" mean this process's own GPU, in the calling thread. Any other device, such as "cuda:1", stays."""
    if device == "cuda" and (count := torch.cuda.device_count()) > 1:
        torch.cuda.set_device(_worker_number() % count)


@functools.cache
def _worker_number() -> int:
    """Claim the lowest number that no living worker of this machine holds, so one that is restarted fills the gap."""
    for number in itertools.count():
        lock = cache_folder() / "workers" / f"{socket.gethostname()}-{number}.lock"
        try:
            _held_until_exit.enter_context(file_lock(lock, wait=False))
            break
        except InputError:
            continue
        except OSError as error:
            raise cache_error(error) from None
    return number
