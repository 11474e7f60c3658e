"""Load a frozen vision-language model by name, from open_clip, transformers or a local folder.

Importing this module loads neither torch nor a model library.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from apl_gym.errors import BackboneError

if TYPE_CHECKING:
    from apl_gym.backbones.base import Backbone, ModelSource

DEFAULT_BACKBONE = "ViT-B-32:openai"

_PAPER_NAME = re.compile(r"RN(50|101)|ViT-(B[-/]32|B[-/]16|L[-/]14)")
_WAYS_OUT = (
    "Check the name and the network, or give `backbone` (--backbone) another open_clip name:tag, a transformers id "
    "such as google/siglip-base-patch16-224, or a local folder. On the demo bank or an embedding file, "
    "`--learner residual` needs no model and no network."
)


def canonical_name(name: str) -> str:
    """Return a backbone's one spelling: a folder's absolute path, or `name:openai` for the paper's names."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return str(folder.resolve())
    model, _, tag = name.partition(":")
    if _PAPER_NAME.fullmatch(model):
        return f"{model.replace('/', '-')}:{tag or 'openai'}"
    return name


def backbone_identity(name: str) -> str:
    """Return a text for cache keys, which changes when the weights may have. No model is loaded."""
    name = canonical_name(name)
    if not Path(name).is_absolute():
        return name
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(Path(name).glob("[!.]*.*"))]
    return f"{name}@{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"


def load_backbone(name: str, device: str = "auto", precision: str = "auto") -> "Backbone":
    """Load a backbone. The last two that were loaded are cached.

    Args:
        name: One of the paper's names such as `ViT-B/32`, open_clip's `name:tag` or `hf-hub:id`, a transformers id,
            or a folder that either library saved.
        device: "auto", or a torch device.
        precision: "auto", "fp32" or "bf16".

    Raises:
        BackboneError: If the model cannot be found, fetched or loaded.
    """
    from apl_gym.utils.devices import choose_device, choose_precision

    chosen = choose_device(device)
    return _load(canonical_name(name), backbone_identity(name), str(chosen), choose_precision(precision, chosen))


def _unpickle(name: str, device: str, precision: str) -> "Backbone":
    """Load the backbone that a pickle names."""
    return load_backbone(name, device, precision)


@functools.lru_cache(maxsize=2)
def _load(name: str, identity: str, device: str, precision: str) -> "Backbone":
    """`identity` is only part of the cache key, so that changed weights are loaded again."""
    from apl_gym.backbones.base import ModelSource

    folder = Path(name)
    if folder.is_absolute() and not folder.is_dir():
        raise BackboneError(f"Could not load the backbone {name!r}: there is no such folder. {_WAYS_OUT}")
    is_open_clip = (folder / "open_clip_config.json").is_file() if folder.is_absolute() else ":" in name
    source = ModelSource(name, device, precision, _unpickle)
    try:
        return _loader(is_open_clip)(source)
    except Exception as error:  # the two libraries and the hub client share no narrower base
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise BackboneError(f"Could not load the backbone {name!r}: {cause}. {_WAYS_OUT}") from error


def _loader(is_open_clip: bool) -> "Callable[[ModelSource], Backbone]":
    """Import only the library that is needed: each takes seconds."""
    if is_open_clip:
        from apl_gym.backbones.from_open_clip import load_open_clip

        return load_open_clip
    from apl_gym.backbones.from_transformers import load_transformers

    return load_transformers
