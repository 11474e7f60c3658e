"""Plays recorded runs again from their queried ids, without their agents, to check that the same comes out."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from apl_bench.results.records import Cell, Manifest, Record
from apl_bench.runner.env_cache import EnvCache, lay_out_files
from apl_bench.runner.executors import reproducibly
from apl_bench.runner.folder import Folder
from apl_bench.runner.identity import Setup, bank_fingerprint
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import open_bank
from apl_gym.config.env_settings import REVISION, BankSettings
from apl_gym.config.overrides import override
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.errors import InputError, unknown_name


def replay_folder(
    root: Path, *, only: Sequence[str] | None = None, seeds: int | None = None, data_root: Path | None = None
) -> Iterator[tuple[Cell, Record, str | None]]:
    """Each finished run of results.csv, with its first difference from the record, or None."""
    folder = Folder(root)
    if (manifest := Manifest.read(folder.path.with_suffix(".json"))) is None:
        raise InputError(f"{root} has no results.json, and so no queried ids. Version 1 of results.csv kept none.")
    if manifest.revision != REVISION:
        raise InputError(
            f"The runs in {root} were played by {'an earlier' if manifest.revision < REVISION else 'a later'} revision "
            f"of the built-in methods ({manifest.revision}; this apl-gym has {REVISION}), so they would not come out "
            "the same. Replay them with the apl-gym that wrote them. `apl report` still shows them, and `apl compare` "
            "plays them afresh and keeps the old ones."
        )
    for name in set(only or ()) - (known := {cell.facts["agent"] for cell in manifest.cells}):
        raise unknown_name("row", name, known)
    supplies = EnvCache()
    with tempfile.TemporaryDirectory() as scratch:
        for cell in (cell for cell in manifest.cells if only is None or cell.facts["agent"] in only):
            if (setup := folder.setup(cell.setup)) is None:
                raise InputError(
                    f"The settings of {cell.facts['agent']} are missing from {root / 'runs' / cell.setup}."
                )
            supplies.paths |= lay_out_files([setup], folder.stored_content, Path(scratch))
            if setup.bank not in supplies.banks:
                supplies.banks[setup.bank] = _same_bank(setup, data_root)
            for seed in range(min(cell.seeds, seeds or cell.seeds)):
                if (record := folder.record(setup.id, seed)) and not record.error:
                    with reproducibly(record.machine["threads"], seed):
                        difference = replay(record, supplies.env(setup.bank, setup.env))
                    yield cell, record, difference


def replay(record: Record, env: ActivePromptEnv) -> str | None:
    """The first difference, or None. The paper's reward is not compared: it depends on the agent's whole action."""
    _, info = env.reset(seed=record.seed)
    for recorded in record.rounds:
        known = info["labels_used"] if recorded["round"] else 0
        if recorded["round"]:
            action = np.zeros(env.task.pool_size)
            action[recorded["pool_ids"]] = np.arange(len(recorded["pool_ids"]), 0, -1)  # the heaviest is asked first
            *_, info = env.step(action)
        now = {name: info[name] for name in ("accuracy", "wrong_labels", "pseudo_labels", "pseudo_accuracy")}
        labels = {
            "queried": env.labelled_rows[known:].tolist(),
            "answers": env.episode.labelled.labels[known:].tolist(),
        }
        for name, value in (labels | now).items():
            if value != recorded[name]:
                return f"in round {recorded['round']}, {name} is {value!s:.40}, and was {recorded[name]!s:.40}"
    return None


def _same_bank(setup: Setup, data_root: Path | None) -> Bank:
    settings = override(BankSettings(), setup.source)
    if data_root is not None:
        moved = data_root.expanduser() / Path(settings.data).name
        is_path = Path(settings.data).is_absolute() and moved.exists()
        settings = dataclasses.replace(settings, data_root=data_root, data=str(moved) if is_path else settings.data)
    try:
        bank = open_bank(settings)
    except InputError as error:
        raise InputError(f"{error} If the data has moved, name its folder with --data-root.") from None
    if (fingerprint := bank_fingerprint(bank)) != setup.bank:
        raise InputError(
            f"{settings.data} is not the data of these runs: its fingerprint is {fingerprint}, not {setup.bank}."
        )
    return bank
