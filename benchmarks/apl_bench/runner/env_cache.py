"""What a process needs to play runs: banks, environments, and copies of the setups' files and plug-ins."""

import contextlib
import importlib
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from apl_bench.results.records import write_file
from apl_bench.runner.identity import Setup, digest, replace_paths
from apl_gym.bank.bank import Bank
from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.oracle import Annotator
from apl_gym.core.rewards import make_reward
from apl_gym.core.rules import make_rule
from apl_gym.envs.active_prompt import make_env
from apl_gym.envs.keywords import resolve_settings
from apl_gym.envs.plugin_wrappers import load_wrapper
from apl_gym.learners.registry import learner_class
from apl_gym.utils.plugins import plugin_class

MAX_CACHED_ENVS = 6  # each holds its bank as tensors


class EnvCache:
    """A per-process LRU cache of environments, keyed by bank and settings.

    Attributes:
        banks: The banks, by fingerprint.
        paths: For a file that a setting names, the path of this machine's copy.
        device: A device to use in place of the settings' own, or None.
        checked: The ids of the setups whose code this process is known to have.
    """

    def __init__(
        self,
        banks: Mapping[str, Bank] | None = None,
        paths: Mapping[str, str] | None = None,
        device: str | None = None,
    ) -> None:
        self.banks = dict(banks or {})
        self.paths = dict(paths or {})
        self.device = device
        self.checked: set[str] = set()
        self._envs: OrderedDict[str, gymnasium.Env] = OrderedDict()

    def env(self, fingerprint: str, keywords: Mapping[str, Any]) -> gymnasium.Env:
        """Return the environment of a bank and some keywords, inside its wrappers."""
        key = digest(fingerprint, keywords)
        if key not in self._envs:
            bank = self.banks[fingerprint]
            local: Any = replace_paths(keywords, self.paths) | ({"device": self.device} if self.device else {})
            with warnings.catch_warnings():
                for note in bank.notes:  # they were shown when the bank was opened
                    warnings.filterwarnings("ignore", re.escape(note))
                self._envs[key] = make_env(data=bank, **local)
        self._envs.move_to_end(key)
        if len(self._envs) > MAX_CACHED_ENVS:
            self._envs.popitem(last=False)
        return self._envs[key]


def load_settings(keywords: Mapping[str, Any]) -> EnvSettings:
    """Resolve the environment's keywords, and import and check every plug-in that they name. No data is opened."""
    settings = resolve_settings(**keywords)
    learner_class(settings.learner)
    make_reward(settings)
    if settings.oracle is not None:
        plugin_class(settings.oracle, "oracle", Annotator)
    for wrapper in settings.wrappers:
        load_wrapper(wrapper)
    for rule in settings.rules:
        make_rule(rule)
    return settings


def copy_files(setups: Iterable[Setup], content_of: Callable[[str], bytes], folder: Path) -> dict[str, str]:
    """Write the files that the setups name into `folder`, and return each copy's path by the original's.

    `content_of` gives a file's content for its digest.
    """
    paths = {}
    for original, file_id in {path: file_id for setup in setups for path, file_id in setup.files.items()}.items():
        copy = folder / file_id / Path(original.replace("\\", "/")).name
        write_file(copy, content_of(file_id))
        paths[original] = str(copy)
    return paths


class PluginCopies:
    """Plug-ins that are imported from copies of their sources, for a process that lacks the originals.

    Their modules are in `sys.modules` only within `imported`, so one process can serve several experiments whose
    plug-ins share a name.

    Args:
        modules: A digest for each source file, by relative path.
        content_of: Gives a file's content for its digest.
        folder: Where to write the copies.
    """

    def __init__(self, modules: Mapping[str, str], content_of: Callable[[str], bytes], folder: Path) -> None:
        self._folder = str(folder)
        self._module_names: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        for relative, file_id in modules.items():
            write_file(folder / relative, content_of(file_id))
            parts = relative.removesuffix(".py").removesuffix("/__init__").split("/")
            self._module_names |= {".".join(parts[: depth + 1]) for depth in range(len(parts))}
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def imported(self, names: Iterable[str]) -> Iterator[None]:
        """Import these `module:Class` from the copies, in place of any modules of the same names.

        A module's code runs only the first time.
        """
        displaced = self._remove_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, self._folder)  # for the whole block, since a plug-in may import a module late
        try:
            for name in names:
                importlib.import_module(name.partition(":")[0])
            yield
        finally:
            sys.path.remove(self._folder)
            self._modules = self._remove_modules()
            sys.modules.update(displaced)

    def _remove_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self._module_names if name in sys.modules}
