"""Find the source files of a `module:Class` plug-in, so that stored work can be tied to the code that made it."""

import ast
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from apl_gym.utils.plugins import is_plugin

_OUR_PACKAGES = ("apl_gym", "apl_agents", "apl_bench", "apl_app")


def module_file(name: str) -> Path | None:
    """Return the file of a plug-in's module, which must be imported already. None for any other name."""
    file = vars(sys.modules[name.partition(":")[0]]).get("__file__") if is_plugin(name) else None
    return Path(file).absolute() if file else None


def source_files(name: str) -> dict[str, Path]:
    """Find a plug-in's own file, and the files beside it that it imports, directly or not.

    Args:
        name: A `module:Class` that is imported already.

    Returns:
        The files, by their path from the folder that the module was imported from. There are none for a built-in
        name or an installed package.
    """
    module = name.partition(":")[0]
    if module.partition(".")[0] in _OUR_PACKAGES or not (path := module_file(name)):
        return {}
    root = path.parents[module.count(".") + (path.stem == "__init__")]
    if str(root) in (*site.getsitepackages(), site.getusersitepackages()):
        return {}
    found: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        for source in _files_run_by_import(waiting.pop(), root):
            if (relative := source.relative_to(root)).as_posix() not in found:
                found[relative.as_posix()] = source
                waiting += _imported_names(source, relative.parent.parts)
    return found


def _files_run_by_import(module: str, root: Path) -> Iterator[Path]:
    parts = module.split(".")
    for depth in range(1, len(parts) + 1) if parts[0] not in _OUR_PACKAGES else ():
        stem = root.joinpath(*parts[:depth])
        yield from (path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file())


def _imported_names(source: Path, package: tuple[str, ...]) -> Iterator[str]:
    """Yield the dotted name of all that a file imports, with relative imports resolved against `package`."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*above, node.module, alias.name))) for alias in node.names)
