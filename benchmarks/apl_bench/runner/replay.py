"""Playing recorded runs again from their queries, without their agents, to check that the same comes out."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gymnasium
import numpy as np

from apl_bench.results.records import Cell, Manifest, Record, setup_folder
from apl_bench.runner.env_cache import EnvCache, PluginCopies, copy_files, load_settings
from apl_bench.runner.executors import reproducibly
from apl_bench.runner.folder import Folder
from apl_bench.runner.identity import Setup, bank_fingerprint, file_digest, plugin_files
from apl_bench.runner.rollout import unwrap
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import open_bank
from apl_gym.config.env_settings import REVISION, BankSettings
from apl_gym.config.names import plugin_names
from apl_gym.config.overrides import override
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.code_digest import source_digest

_USE_STORED = "If you trust the folder, --stored-plugins runs the copies that it holds."


def replay_folder(
    root: Path,
    *,
    only: Sequence[str] | None = None,
    seeds: int | None = None,
    data_root: Path | None = None,
    stored_plugins: bool = False,
) -> Iterator[tuple[Cell, Record, str | None]]:
    """Replay the finished runs of a folder's results.csv.

    Args:
        root: The results folder.
        only: The names of the rows to replay. By default all.
        seeds: Replay only this many seeds of each row.
        data_root: The folder of the data, if it has moved.
        stored_plugins: Whether to run the folder's copies of the environment's plug-ins. A folder may come from
            anyone, so by default they are imported as usual, and must not have been edited.

    Yields:
        Each run's cell and record, with its first difference from the record, or None.

    Raises:
        InputError: If the runs cannot be replayed, or their data or plug-ins are missing or have changed.
    """
    folder = Folder(root)
    cells = _current_manifest(folder).cells
    for name in set(only or ()) - (known := {cell.facts["agent"] for cell in cells}):
        raise unknown_name("row", name, known)
    shared = EnvCache()
    with tempfile.TemporaryDirectory() as scratch:
        for cell in (cell for cell in cells if only is None or cell.facts["agent"] in only):
            if (setup := folder.setup(cell.setup)) is None:
                missing = setup_folder(root, cell.setup)
                raise InputError(f"The settings of {cell.facts['agent']} are missing from {missing}.")
            shared.paths |= copy_files([setup], folder.stored_content, Path(scratch))
            if setup.bank not in shared.banks:
                shared.banks[setup.bank] = _open_same_bank(setup, data_root)
            with contextlib.ExitStack() as stack:
                envs = shared
                if stored_plugins and plugin_names(setup.env):
                    stack.enter_context(_stored_plugins(setup, folder))
                    envs = EnvCache(shared.banks, shared.paths)  # another setup may have another version of them
                else:
                    _import_unchanged_plugins(setup, folder)
                for seed in range(min(cell.seeds, seeds or cell.seeds)):
                    if record := folder.finished_record(setup.id, seed):
                        with reproducibly(record.machine["threads"], seed):
                            difference = replay(record, envs.env(setup.bank, setup.env))
                        yield cell, record, difference


def replay(record: Record, env: gymnasium.Env) -> str | None:
    """Replay one run, and describe its first difference from the record, or return None.

    Rewards are not compared, since the paper's depends on the agent's whole action, which is not recorded.
    """
    inner = unwrap(env)
    _, info = env.reset(seed=record.seed)
    for recorded in record.rounds:
        known = info["labels_used"] if recorded["round"] else 0
        if recorded["round"]:
            action = np.zeros(inner.task.pool_size)
            action[recorded["pool_ids"]] = np.arange(len(recorded["pool_ids"]), 0, -1)  # the heaviest is asked first
            *_, info = env.step(action)
        replayed = {
            "queried": inner.labelled_rows[known:].tolist(),
            "answers": inner.episode.answers.labels[known:].tolist(),
            **{name: info[name] for name in ("accuracy", "wrong_labels", "pseudo_labels", "pseudo_accuracy")},
        }
        for name, value in replayed.items():
            if value != recorded[name]:
                return f"in round {recorded['round']}, {name} is {value!s:.40}, and was {recorded[name]!s:.40}"
    return None


def _current_manifest(folder: Folder) -> Manifest:
    if (manifest := folder.manifest()) is None:
        raise InputError(
            f"{folder.root} has no results.json, and so no queried ids. Version 1 of results.csv kept none."
        )
    if manifest.revision != REVISION:
        which = "an earlier" if manifest.revision < REVISION else "a later"
        raise InputError(
            f"The runs in {folder.root} were played by {which} revision of the built-in methods "
            f"({manifest.revision}; this apl-gym has {REVISION}), so they would not come out the same. Replay them "
            "with the apl-gym that wrote them. `apl report` still shows them, and `apl compare` plays them afresh and "
            "keeps the old ones."
        )
    return manifest


def _import_unchanged_plugins(setup: Setup, folder: Folder) -> None:
    """Import the environment's plug-ins as usual, and refuse any whose code has changed since the runs."""
    try:
        load_settings(setup.env)
    except InputError as error:
        raise InputError(f"{error} {_USE_STORED}" if setup.modules else str(error)) from None
    for relative, path in plugin_files(plugin_names(setup.env)).items():
        if not setup.modules or (file_id := setup.modules.get(relative)) == file_digest(path):
            continue
        if file_id is None or source_digest(folder.stored_content(file_id)) != source_digest(path.read_bytes()):
            raise InputError(f"{path} has changed since these runs were played. {_USE_STORED}")


@contextlib.contextmanager
def _stored_plugins(setup: Setup, folder: Folder) -> Iterator[None]:
    """Import the environment's plug-ins from the folder's copies."""
    names = plugin_names(setup.env)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        try:
            stack.enter_context(PluginCopies(setup.modules, folder.stored_content, Path(scratch)).imported(names))
        except ImportError as error:
            raise InputError(f"Cannot import {', '.join(names)} from the folder's copies: {error}.") from None
        yield


def _open_same_bank(setup: Setup, data_root: Path | None) -> Bank:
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
