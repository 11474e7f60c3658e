"""Digests of the code that some classes and functions can reach, to tell whether stored results are theirs.

apl-gym's own code counts by the definitions that are reached, so that an edit of one agent spares the others. A user's
module counts whole, with all that it imports, from anywhere. A library from a package index counts by its version.
Sources are read, and nothing is imported.
"""

import argparse
import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from apl_gym.utils.plugins import OUR_PACKAGES
from apl_gym.utils.syntax import Source

NOTEBOOK = "__main__"
"""The key of code that has no file."""

# What the built-in methods compute with. Another version is like another processor: it rounds differently.
_NUMERICAL_LIBRARIES = ("torch", "torchvision", "numpy", "scipy", "sklearn", "gymnasium", "tianshou")
# What cannot change a result, or has its whole effect in the content of a bank.
_PLUMBING = (
    *("apl_gym.errors", "apl_gym.config.names", "apl_gym.envs.rendering", "apl_gym.backbones.hub"),
    *("apl_gym.utils.files", "apl_gym.utils.plugins", "apl_gym.utils.progress", "apl_gym.utils.timing"),
    *("apl_gym.bank.build", "apl_gym.bank.scan", "apl_gym.bank.memmap"),
    *("apl_app", "apl_bench.report", "apl_bench.results", "apl_bench.runner.session", "apl_bench.experiment"),
)
_WEIGHTS = re.compile(r"[\w-]+\.safetensors")

_loaded_sources: dict[str, tuple[object, bytes]] = {}
_own_walks: dict[tuple[object, ...], "_Walk"] = {}
_parse = functools.lru_cache(maxsize=1024)(Source)


class _Module(NamedTuple):
    name: str
    file: Path | None
    folders: list[str]  # of a package

    @property
    def root(self) -> Path | None:
        """The folder from which it is imported."""
        depth = self.name.count(".") + bool(self.folders)
        return self.file.parents[min(depth, len(self.file.parents) - 1)] if self.file else None


def digest_code(roots: Iterable[object], skip: Iterable[str] = ()) -> dict[str, str]:
    """Digest all the code that the roots can reach.

    Args:
        roots: Classes, functions or objects, or the dotted names of definitions, such as `"apl_gym.Episode"`.
        skip: The dotted names of apl-gym's packages, modules and definitions that are not followed.

    Returns:
        A digest for each file, by its path from the folder that it is imported from, and the version of each installed
        distribution, by its name.
    """
    walk = _Walk(skip)
    for root in roots:
        walk.add_root(root)
    # Only apl-gym's own code is known to depend on nothing but the files that were read.
    if key := walk.own_key():
        if key not in _own_walks or not _own_walks[key].is_current():
            walk.digests()
            _own_walks[key] = walk
        walk = _own_walks[key]
    return walk.digests()


def changed_code(earlier: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """List the files and distributions in which two results of `digest_code` differ."""
    return sorted(name for name in {*earlier, *current} if earlier.get(name) != current.get(name))


def is_users_source(key: str) -> bool:
    """Say whether a key of `digest_code` is a user's module or notebook, and neither apl-gym's nor a library."""
    return key == NOTEBOOK or (key.endswith(".py") and key.partition("/")[0] not in OUR_PACKAGES)


def source_digest(content: bytes) -> str:
    """Digest what a module's source does, or its bytes if it is not Python."""
    try:
        return _parse(content, "", "").whole.digest
    except (SyntaxError, ValueError):
        return hashlib.sha256(content).hexdigest()


class _Walk:
    def __init__(self, skip: Iterable[str]) -> None:
        self._skip = tuple(f"{name}." for name in (*_PLUMBING, *skip))
        self._waiting: list[str] = []
        self._seen: set[object] = set()
        self._plugin_packages: set[str] = set()
        self._added_folders: list[str] = []
        self._found: dict[str, _Module] = {}
        self._sources: dict[str, Source] = {}
        self._parts: dict[str, set[str]] = defaultdict(set)
        self._versions: dict[str, str] = {}
        self._read: list[tuple[str, Path, bytes]] = []
        self._weights: dict[Path, str] = {}

    def own_key(self) -> tuple[object, ...] | None:
        """Identify a walk that has not begun, if all its roots are apl-gym's own."""
        return None if self._parts or not all(map(_is_ours, self._waiting)) else (self._skip, *self._waiting)

    def is_current(self) -> bool:
        """Say whether all that the walk has read is as it was."""
        return all(_source_in_use(name, file) == content for name, file, content in self._read) and all(
            file.is_file() and _hash(file.read_bytes()) == digest for file, digest in self._weights.items()
        )

    def add_root(self, root: Any) -> None:
        if isinstance(root, functools.partial):
            self._parts[NOTEBOOK].add(self._describe(root, NOTEBOOK))
            root = root.func
        if not isinstance(root, str):
            root = root if hasattr(root, "__qualname__") else type(root)
            if not getattr(sys.modules.get(root.__module__), "__file__", None):
                self._parts[NOTEBOOK].add(self._describe(root, root.__module__))
                return
            root = f"{root.__module__}.{root.__qualname__}".replace("__mp_main__", "__main__")  # in a worker
        self._plugin_packages.add(root.partition(".")[0])
        self._waiting.append(root)

    def digests(self) -> dict[str, str]:
        while self._waiting:
            if self._is_new(name := self._waiting.pop()):
                if name.partition(".")[0] in OUR_PACKAGES:
                    self._follow_ours(name)
                else:
                    self._follow_theirs(name)
        digests = {name: _hash(" ".join(sorted(parts)).encode()) for name, parts in self._parts.items()}
        return dict(sorted((digests | self._versions).items()))

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _follow_ours(self, name: str) -> None:
        if f"{name}.".startswith(self._skip) or not (modules := self._modules_along(name)):
            return
        module = modules[-1]
        if module.file is None:
            return
        source, rest = self._source(module, module.file), name.removeprefix(module.name).removeprefix(".")
        head, dot, tail = rest.partition(".")
        if not head:  # the module itself is passed around
            self._waiting += [f"{module.name}.{each}" for each in (*source.definitions, *source.aliases) if each]
        elif head not in source.definitions:
            self._waiting += [f"{target}{dot}{tail}" for target in source.aliases.get(head, ()) if _is_ours(target)]
        else:
            for each in ("", head):
                if self._is_new((module.name, each)):
                    reading = source.definition(each)
                    self._parts[_label(module)].add(reading.digest)
                    self._waiting += filter(_is_ours, reading.uses)
                    for weights in filter(_WEIGHTS.fullmatch, reading.strings):
                        if (file := module.file.with_name(weights)).is_file():
                            self._weights[file] = digest = _hash(file.read_bytes())
                            self._parts[f"{_label(module).rpartition('/')[0]}/{weights}"].add(digest)

    def _follow_theirs(self, name: str) -> None:
        top = name.partition(".")[0]
        if top not in self._plugin_packages and (top in sys.stdlib_module_names or top in _NUMERICAL_LIBRARIES):
            return
        for module in self._modules_along(name):  # an import runs each package on the way
            if module.file is None or module.root is None:
                continue
            if distribution := _distribution_of(module.root, _label(module)):
                self._versions[distribution.name] = distribution.version
                if top not in self._plugin_packages and not _is_own_build(distribution):
                    return
            if self._is_new((module.name,)):
                self._add_module(module, module.file)

    def _add_module(self, module: _Module, file: Path) -> None:
        try:
            source = self._source(module, file)
        except (SyntaxError, ValueError):  # such as a compiled extension
            self._parts[module.name].add(_hash(file.read_bytes()))
            return
        except OSError:  # such as a module in a zip file
            return
        self._parts[_label(module)].add(source.whole.digest)
        self._added_folders += [*_folders_put_on_path(source, module.name, file), str(module.root)]
        self._waiting += sorted(name for name in source.imports if not _is_ours(name))
        self._waiting += filter(_is_ours, (*source.whole.uses, *source.aliases.get("*", ())))

    def _source(self, module: _Module, file: Path) -> Source:
        if module.name not in self._sources:
            package = module.name if module.folders else module.name.rpartition(".")[0]
            self._read.append((module.name, file, content := _source_in_use(module.name, file)))
            self._sources[module.name] = _parse(content, module.name, package)
        return self._sources[module.name]

    def _modules_along(self, name: str) -> list[_Module]:
        """Find the packages and the module with which a dotted name begins."""
        modules: list[_Module] = []
        for part in name.split("."):
            parent = modules[-1] if modules else None
            if (parent and not parent.folders) or not part.isidentifier():
                break
            full = f"{parent.name}.{part}" if parent else part
            if not (module := self._found.get(full) or self._find(full, parent)):
                break
            modules.append(self._found.setdefault(full, module))
        return modules

    def _find(self, name: str, parent: _Module | None) -> _Module | None:
        if (loaded := sys.modules.get(name)) is not None:
            file, folders = getattr(loaded, "__file__", None), getattr(loaded, "__path__", ())
        else:
            if parent:
                spec = PathFinder.find_spec(name.rpartition(".")[2], parent.folders)
            else:
                spec = importlib.util.find_spec(name) or PathFinder.find_spec(name, self._added_folders)
            if spec is None:
                return None
            file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations or ()
        return _Module(name, Path(file).absolute() if file else None, list(folders))

    def _describe(self, value: Any, home: str) -> str:
        """Spell out an object of a notebook, which has no source, by its bytecode and the globals that it reads."""
        parts: Iterable[Any]
        if isinstance(value, ModuleType):
            self._waiting.append(value.__name__)
            return value.__name__
        if isinstance(value, type | FunctionType):
            if value.__module__ != home:
                self._waiting.append(f"{value.__module__}.{value.__qualname__}")
            if value.__module__ != home or not self._is_new(value):
                return value.__qualname__
        if isinstance(value, type):
            own = {name: each for name, each in vars(value).items() if name not in ("__doc__", "__firstlineno__")}
            parts = [value.__bases__, own]
        elif isinstance(value, FunctionType):
            names = sorted(_names_in(value.__code__) & value.__globals__.keys())
            constants = [each for each in value.__code__.co_consts if each is not None and each != value.__doc__]
            parts = [value.__code__.co_code, value.__code__.co_names, constants, value.__defaults__]
            parts += [value.__kwdefaults__, [cell.cell_contents for cell in value.__closure__ or ()]]
            parts += [value.__globals__[name] for name in names]
        elif isinstance(value, CodeType):
            parts = [value.co_code, value.co_names, value.co_consts]
        elif isinstance(value, classmethod | staticmethod | property):
            parts = [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, dict | list | tuple):
            parts = value.items() if isinstance(value, dict) else value
        elif isinstance(value, set | frozenset):
            parts = sorted(self._describe(each, home) for each in value)
        elif isinstance(value, str | bytes | int | float | PurePath | np.generic):
            return repr(value)
        elif isinstance(value, np.ndarray):
            return f"{value.shape} {_hash(value.tobytes())}"
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor | torch.nn.Module):
            is_tensor = isinstance(value, torch.Tensor)
            parts = [type(value), value.detach().cpu().double().numpy() if is_tensor else value.state_dict()]
            parts += [vars(value)] if _is_object_from(home, value) and self._is_new(id(value)) else []
        elif isinstance(value, SimpleNamespace | argparse.Namespace) or _is_object_from(home, value):
            parts = [type(value), vars(value) if self._is_new(id(value)) else ()]
        else:
            return self._describe(type(value), home)
        return f"({' '.join(self._describe(part, home) for part in parts)})"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in OUR_PACKAGES


def _is_object_from(home: str, value: object) -> bool:
    """Say whether it is an object of one of the module's classes, or one of its functions behind a cache."""
    return getattr(value, "__module__", None) == home and hasattr(value, "__dict__")


def _label(module: _Module) -> str:
    return module.name.replace(".", "/") + ("/__init__.py" if module.folders else ".py")


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _source_in_use(name: str, file: Path) -> bytes:
    """Read a module's source, once for each time that it is imported: a later edit is not what this process runs."""
    if (module := sys.modules.get(name)) is None:
        return file.read_bytes()
    loading = getattr(module, "__spec__", None) or module  # `importlib.reload` makes a new spec
    if name not in _loaded_sources or _loaded_sources[name][0] is not loading:
        _loaded_sources[name] = loading, file.read_bytes()
    return _loaded_sources[name][1]


def _folders_put_on_path(source: Source, name: str, file: Path) -> list[str]:
    """List the folders that a module may add to `sys.path` inside a function, which has not run yet.

    The strings and paths in each addition are joined, and tried from the module's folder upwards and from here.
    """
    known, folders = getattr(sys.modules.get(name), "__dict__", {}) | {"__file__": None}, []
    for pieces in source.path_changes:
        values = (known.get(piece.id) if isinstance(piece, ast.Name) else piece.value for piece in pieces)
        parts = [os.path.expanduser(value) for value in values if isinstance(value, str | PurePath)]  # noqa: PTH111 (never raises)
        for joined in (Path(*parts), Path(".", *(part.lstrip("/") for part in parts))):  # as in `folder + "/lib"`
            folders += [str(start / joined) for start in (*file.parents, Path.cwd())]
    return folders


def _distribution_of(root: Path, file: str) -> importlib.metadata.Distribution | None:
    """Find the distribution that installed a file in `root`. An editable one lists none of its sources."""
    folder = _installer_of(file.removesuffix(".py"), tuple(root.glob("*.dist-info")))
    return importlib.metadata.Distribution.at(folder) if folder else None


@functools.cache
def _installer_of(stem: str, installed: tuple[Path, ...]) -> Path | None:
    likely_first = sorted(installed, key=lambda folder: not folder.name.lower().startswith(stem[:3].lower()))
    for folder in likely_first:
        if f"\n{stem}." in f"\n{importlib.metadata.Distribution.at(folder).read_text('RECORD')}":
            return folder
    return None


def _is_own_build(distribution: importlib.metadata.Distribution) -> bool:
    """Say whether it was installed from a folder or a repository, and so may change under one version."""
    is_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"  # it records the folder of its build
    return not is_conda and distribution.read_text("direct_url.json") is not None
