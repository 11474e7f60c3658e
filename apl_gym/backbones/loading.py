"""Frozen vision-language models, from open_clip, from transformers, or from a folder of either."""

import functools
import hashlib
import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

from apl_gym.errors import BackboneError

if TYPE_CHECKING:
    from apl_gym.backbones.base import Backbone

DEFAULT_BACKBONE = "ViT-B-32:openai"

_PAPER_NAME = re.compile(r"RN(50|101)|ViT-(B[-/]32|B[-/]16|L[-/]14)")
_WAYS_OUT = (
    "Check the name and the network, or give `backbone` (--backbone) another open_clip name:tag, a transformers id "
    "such as google/siglip-base-patch16-224, or a local folder. On the demo bank or an embedding file, "
    "`--learner residual` needs no model and no network."
)


def canonical_name(name: str) -> str:
    """One spelling for each backbone: a folder's absolute path, and `name:openai` for the paper's names."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return str(folder.resolve())
    model, _, tag = name.partition(":")
    if _PAPER_NAME.fullmatch(model):
        return f"{model.replace('/', '-')}:{tag or 'openai'}"
    return name


def backbone_identity(name: str) -> str:
    """A text for cache keys, which changes when the weights may have. It loads no model."""
    name = canonical_name(name)
    if not Path(name).is_absolute():
        return name
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(Path(name).glob("[!.]*.*"))]
    return f"{name}@{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"


def load_backbone(name: str, device: str = "auto", precision: str = "auto") -> "Backbone":
    """Load a backbone, or give the one that is loaded already."""
    from apl_gym.utils.devices import choose_device, choose_precision

    chosen = choose_device(device)
    return _load(canonical_name(name), backbone_identity(name), str(chosen), choose_precision(precision, chosen))


@functools.lru_cache(maxsize=2)
def _load(name: str, identity: str, device: str, precision: str) -> "Backbone":
    folder = Path(name)
    if folder.is_absolute() and not folder.is_dir():
        raise BackboneError(f"Could not load the backbone {name!r}: there is no such folder. {_WAYS_OUT}")
    is_open_clip = (folder / "open_clip_config.json").is_file() if folder.is_absolute() else ":" in name
    library = importlib.import_module(f"apl_gym.backbones.from_{'open_clip' if is_open_clip else 'transformers'}")
    try:
        return library.load(name, device, precision)
    except Exception as error:  # the two libraries and the hub client share no narrower base
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise BackboneError(f"Could not load the backbone {name!r}: {cause}. {_WAYS_OUT}") from error
