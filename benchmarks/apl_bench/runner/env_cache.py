"""The banks and files that runs need, and the environments made from them.

Copies of the files that setups name, for a machine that lacks the originals.
"""

import importlib
import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from apl_bench.results.records import write_whole
from apl_bench.runner.identity import Setup, digest, with_paths
from apl_bench.runner.rollout import Entry
from apl_gym.bank.bank import Bank
from apl_gym.envs.active_prompt import ActivePromptEnv

KEPT_ENVS = 6


class EnvCache:
    """One for each process.

    Attributes:
        banks: by fingerprint.
        paths: where this machine has the files that settings name, if not where they say.
        device: a device to use instead of the settings' own.
    """

    def __init__(self, banks: Mapping[str, Bank] | None = None, paths: Mapping[str, str] | None = None) -> None:
        self.banks = dict(banks or {})
        self.paths = dict(paths or {})
        self.device: str | None = None
        self._envs: OrderedDict[str, ActivePromptEnv] = OrderedDict()

    def entry(self, setup: Setup) -> Entry:
        env, settings = self.env(setup.bank, setup.env), with_paths(setup.agent_changes, self.paths)
        return Entry(data=env.bank.name, env=env, agent=setup.agent, agent_settings=settings, changed_settings="")

    def env(self, fingerprint: str, keywords: Mapping[str, Any]) -> ActivePromptEnv:
        """The latest few are kept: each holds its bank as tensors."""
        key = digest(fingerprint, keywords)
        if key not in self._envs:
            bank = self.banks[fingerprint]
            local = with_paths(keywords, self.paths) | ({"device": self.device} if self.device else {})
            with warnings.catch_warnings():
                for note in bank.notes:  # they were shown when the bank was opened
                    warnings.filterwarnings("ignore", re.escape(note))
                self._envs[key] = ActivePromptEnv(data=bank, **local)
        self._envs.move_to_end(key)
        if len(self._envs) > KEPT_ENVS:
            self._envs.popitem(last=False)
        return self._envs[key]


def lay_out_files(setups: Iterable[Setup], content_of: Callable[[str], bytes], folder: Path) -> dict[str, str]:
    """Write them into `folder`, under their own names. Gives the copy's path for each original's."""
    paths = {}
    for original, file_id in {path: file_id for setup in setups for path, file_id in setup.files.items()}.items():
        copy = folder / file_id / Path(original.replace("\\", "/")).name
        write_whole(copy, content_of(file_id))
        paths[original] = str(copy)
    return paths


def import_agents(setups: Iterable[Setup], content_of: Callable[[str], bytes], folder: Path) -> None:
    """Import users' agents from their copies, in the place of any that an earlier comparison left."""
    setups = [setup for setup in setups if setup.modules]
    for relative, file_id in {name: file_id for setup in setups for name, file_id in setup.modules.items()}.items():
        write_whole(folder / relative, content_of(file_id))
        parts = relative.removesuffix(".py").removesuffix("/__init__").split("/")
        for depth in range(len(parts)):
            sys.modules.pop(".".join(parts[: depth + 1]), None)
    sys.path.insert(0, str(folder))  # it stays, for what an agent imports late
    importlib.invalidate_caches()
    for setup in setups:
        importlib.import_module(setup.agent.partition(":")[0])
