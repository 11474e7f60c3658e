"""A second device that is as strict as a GPU, for machines that have none.

It refuses mixed tensors, float64 as MPS does, and operations that would not repeat on CUDA with torch's settings then.
"""

import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from apl_gym.backbones import loading as backbones
from apl_gym.core import pool as vectors
from apl_gym.envs import active_prompt as env
from apl_gym.utils import determinism
from apl_gym.utils import devices as hardware

ELSEWHERE = torch.device("meta")
GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not module.is_available(), reason=f"there is no {name} device"))
    for name, module in (("cuda", torch.cuda), ("mps", torch.backends.mps))
]
_NEEDS_SETTINGS = re.compile(r"aten\.(\w*mm|convolution|scatter_add|scatter_reduce|index_add|index_put|cumsum)_?\.")


class Remote(torch.Tensor):
    """Claims to lie on another device, and so refuses `.numpy()`, but holds real numbers."""

    def __new__(cls, held):
        assert held.dtype != torch.float64, "MPS has no float64"
        tensor = cls._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=ELSEWHERE)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


def _mapped(value, function):
    """Apply a function to the tensors in an operator's arguments or result. torch's own `tree_map` is far slower."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _mapped(each, function) for name, each in value.items()}
    return type(value)([_mapped(each, function) for each in value]) if isinstance(value, list | tuple) else value


class StandIn(TorchDispatchMode):
    operations = 0

    def __enter__(self):
        self._patch = mock.patch.object(determinism, "_has_cuda", return_value=True)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = []

        def unwrap(tensor):
            tensors.append(tensor)
            return tensor.held if isinstance(tensor, Remote) else tensor

        held_args, held_kwargs = _mapped((args, kwargs or {}), unwrap)
        is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
        self.operations += is_remote
        if is_remote and function is not torch.ops.aten.copy_.default:
            assert all(isinstance(tensor, Remote) or tensor.ndim == 0 for tensor in tensors), (
                f"{function} mixes devices"
            )
        if is_remote and _NEEDS_SETTINGS.match(str(function)):
            assert torch.are_deterministic_algorithms_enabled(), f"{function} is outside deterministic_cuda()"
        if held_kwargs.get("device") is not None:
            is_remote, held_kwargs["device"] = held_kwargs["device"] == ELSEWHERE, torch.device("cpu")
        result = function(*held_args, **held_kwargs)
        if held_args and result is held_args[0]:  # in place
            return args[0]
        return _mapped(result, Remote) if is_remote else result


def send_envs_elsewhere(monkeypatch):
    """Envs made from now on choose the stand-in device. Make and play them under `StandIn`."""
    monkeypatch.setattr(backbones, "_load", backbones._load.__wrapped__)
    monkeypatch.setitem(vectors._RESIDENT_BYTES, ELSEWHERE.type, 1 << 30)
    for module in (env, hardware):
        monkeypatch.setattr(module, "choose_device", lambda _: ELSEWHERE)
    tensor = partial(torch.tensor, device="cpu")  # asked for a meta tensor, it would drop a list's values
    monkeypatch.setattr(torch, "tensor", lambda data, device="cpu", **options: tensor(data, **options).to(device))
