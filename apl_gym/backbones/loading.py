"""Load a frozen vision-language model by name, from open_clip, transformers or a local folder.

Importing this module loads neither torch nor a model library.
"""

import functools
import hashlib
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from apl_gym.backbones.hub import KINDS_OF_NAMES, explain_failure
from apl_gym.backbones.identity import Identity, Record, Revision, read_record, write_record
from apl_gym.errors import BackboneError

if TYPE_CHECKING:
    from apl_gym.backbones.base import Backbone, ModelSource

DEFAULT_BACKBONE = "ViT-B-32:openai"

_PAPER_NAME = re.compile(r"RN(50|101)|ViT-(B[-/]32|B[-/]16|L[-/]14)")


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
    """Return a backbone's name, and for a folder its files' sizes and times. No model is loaded.

    This names a setting in a run's id. It does not tell which weights the name gives, as `identify` does.
    """
    name = canonical_name(name)
    if not Path(name).is_absolute():
        return name
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(Path(name).glob("[!.]*.*"))]
    return f"{name}@{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"


def identify(name: str, device: str = "auto", precision: str = "auto") -> Identity:
    """Return the identity of the model that a name gives now. It is loaded only if its files are new or changed.

    Raises:
        BackboneError: If it has to be loaded, and cannot be.
    """
    name = canonical_name(name)
    record = read_record(name)
    if record and record.revision.is_current(name):
        return record.identity
    try:
        return load_backbone(name, device, precision).identity
    except BackboneError as error:
        if not (record and record.revision.repo):
            raise
        warnings.warn(f"The cached embeddings of an earlier revision are used. {error}", stacklevel=2)
        return record.identity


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

    name, chosen = canonical_name(name), choose_device(device)
    files = Revision.of_folder(Path(name)) if Path(name).is_absolute() else None
    backbone = _load(name, files, str(chosen), choose_precision(precision, chosen))
    write_record(name, Record(backbone.identity, backbone.revision))
    return backbone


def _unpickle(name: str, device: str, precision: str) -> "Backbone":
    """Load the backbone that a pickle names."""
    return load_backbone(name, device, precision)


@functools.lru_cache(maxsize=2)
def _load(name: str, files: Revision | None, device: str, precision: str) -> "Backbone":
    """`files` is only part of the cache key, so that changed weights are loaded again."""
    from apl_gym.backbones.base import ModelSource

    folder = Path(name)
    if folder.is_absolute() and not folder.is_dir():
        raise BackboneError(f"Could not load the backbone {name!r}: there is no such folder. {KINDS_OF_NAMES}")
    is_open_clip = (folder / "open_clip_config.json").is_file() if folder.is_absolute() else ":" in name
    source = ModelSource(name, device, precision, _unpickle)
    try:
        return _loader(is_open_clip)(source)
    except Exception as error:  # the two libraries and the hub client share no narrower base
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = explain_failure(error) or f"{cause}. {KINDS_OF_NAMES}"
        raise BackboneError(f"Could not load the backbone {name!r}: {advice}") from error


def _loader(is_open_clip: bool) -> "Callable[[ModelSource], Backbone]":
    """Import only the library that is needed: each takes seconds."""
    if is_open_clip:
        from apl_gym.backbones.from_open_clip import load_open_clip

        return load_open_clip
    from apl_gym.backbones.from_transformers import load_transformers

    return load_transformers
