"""The banks and files that runs need, and the environments made from them."""

import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from apl_bench.runner.fingerprints import digest
from apl_bench.runner.setup import Setup, with_paths
from apl_bench.runs import Entry
from apl_gym.bank.bank import Bank
from apl_gym.env import ActivePromptEnv

KEPT_ENVS = 6


class Supplies:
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
