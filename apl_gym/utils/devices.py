"""The choice of device and precision, and the fastest matrix product that they offer."""

import os
import platform

import torch
from torch import Tensor

from apl_gym.errors import InputError

# On x86, torch sends fp32 products to MKL, which runs at half of oneDNN's rate on AMD processors.
ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def choose_device(name: str = "auto") -> torch.device:
    """Return the device of this name. "auto" is CUDA where there is one, and otherwise the CPU.

    Raises:
        InputError: If the name is unknown, or there is no such GPU.
    """
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    if name != "auto" and device.type != "cpu":
        count = torch.get_device_module(device).device_count()
        if (device.index or 0) >= count:
            raise InputError(
                f"device={name!r}, but torch finds {count} {device.type.upper()} devices. Use device='cpu'."
            )
    if device.type == "cuda":  # older torch asks for this to make cuBLAS repeat, and reads it at the first product
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return device


def float64_device(device: torch.device) -> torch.device:
    """Return where to compute in float64, which MPS lacks."""
    return device if device.type == "cuda" else torch.device("cpu")


def choose_precision(precision: str, device: torch.device) -> str:
    """Return "fp32" or "bf16", the precision of a backbone's matrix products.

    "auto" is bf16 only where the hardware has it, since it is slow when emulated.
    """
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:  # CPUs with AMX have this too. Older torch has no public test
            native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return "bf16" if native else "fp32"
    if precision not in ("fp32", "bf16"):
        raise InputError(f"Unknown precision {precision!r}. Choose auto, fp32 or bf16.")
    return precision


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the torch dtype for `choose_precision`'s choice."""
    return torch.bfloat16 if choose_precision(precision, device) == "bf16" else torch.float32


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `rows @ weight.T + bias` with torch's private oneDNN operator, which has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")


def dot_rows(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` for shapes `(..., D)` and `(K, D)`, with oneDNN where that is faster and allowed."""
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    large = left.numel() * len(right) >= 1 << 22
    if ONEDNN and large and left.is_cpu and left.dtype == torch.float32 and not needs_gradient:
        return onednn_linear(left, right.contiguous())
    return left @ right.T
