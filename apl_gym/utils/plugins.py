"""Loading users' classes that are named as `module:Class`, and finding the source files that identify them.

The module is looked for in the current folder first, and then among the installed packages. Importing it runs its
code, so a name must come from the user, and never from a file that is merely opened.
"""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from apl_gym.errors import InputError, unknown_name

OUR_PACKAGES = ("apl_gym", "apl_agents", "apl_bench", "apl_app")


def is_plugin(name: object) -> TypeGuard[str]:
    """Return whether a choice is meant as `module:Class`, and not as a built-in name, a class or an object."""
    return isinstance(name, str) and ":" in name


def check_plugin_name(name: str, kind: str) -> None:
    """Check that a name has the form `module:Class` and that its package or file exists, without importing it.

    Raises:
        InputError: If not. `kind`, such as "reward", goes into the message.
    """
    module, _, class_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), class_name)) or module.endswith(".py"):
        raise InputError(
            f"{kind.capitalize()} {name!r} is not of the form module:Class. "
            f"For my_{kind}.py, write my_{kind}:My{kind.capitalize()}."
        )
    package = module.partition(".")[0]
    if package not in sys.modules:
        with _current_folder_on_path():
            if importlib.util.find_spec(package) is None:
                raise _no_module(module)


def load_plugin(name: str, kind: str, base: type) -> type[Any]:
    """Import the class that `module:Class` names.

    Args:
        name: Such as "my_reward:MyReward".
        kind: What the class is for, such as "reward". It goes into error messages.
        base: The class that it must extend.

    Returns:
        The class.

    Raises:
        InputError: If the module or the class does not exist, or the class is abstract or does not extend `base`.
    """
    check_plugin_name(name, kind)
    module_name, _, class_name = name.partition(":")
    module = _import_module(module_name)
    try:
        found = getattr(module, class_name)
    except AttributeError:
        others = [key for key, value in vars(module).items() if _extends(value, base) and not inspect.isabstract(value)]
        if others:
            raise unknown_name(f"{kind} class in {module_name}:", class_name, others) from None
        raise InputError(f"{module!r} has no {class_name!r}, nor any other subclass of {_public_name(base)}.") from None
    return _checked_class(found, name, base)


def plugin_class(choice: object, kind: str, base: type) -> type[Any]:
    """Return the checked class of a choice that is `module:Class`, a class or an object."""
    if isinstance(choice, str):
        return load_plugin(choice, kind, base)
    found = choice if isinstance(choice, type) else type(choice)
    return _checked_class(found, f"The {kind} {found.__name__!r}", base)


def make_plugin(choice: object, kind: str, base: type, *arguments: object) -> Any:
    """Return an object of `base`: the choice itself if it is one, or else its class called with `arguments`."""
    found = plugin_class(choice, kind, base)
    if not isinstance(choice, str | type):
        return choice
    try:
        inspect.signature(found).bind(*arguments)
    except TypeError as error:
        given = f"{len(arguments)} argument{'s' * (len(arguments) > 1)}" if arguments else "no arguments"
        raise InputError(
            f"The {kind} {found.__name__!r} is made with {given}, which its __init__ refuses: {error}."
        ) from None
    return found(*arguments)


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
    if module.partition(".")[0] in OUR_PACKAGES or not (path := module_file(name)):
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


def _checked_class(found: Any, description: str, base: type) -> type[Any]:
    if not _extends(found, base):
        raise InputError(f"{description} must be a subclass of {_public_name(base)}.")
    if inspect.isabstract(found):
        raise InputError(f"{description} must define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _public_name(base: type) -> str:
    """Return a base class's name as users import it, such as `apl_gym.Reward`."""
    return f"{base.__module__.partition('.')[0]}.{base.__name__}"


def _import_module(name: str) -> ModuleType:
    with _current_folder_on_path():
        try:
            return importlib.import_module(name)
        except SyntaxError as error:
            raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # a fault inside the user's module, whose traceback they need
            raise _no_module(name) from None


def _no_module(name: str) -> InputError:
    return InputError(f"There is no module {name!r} in {Path.cwd()}, or among the installed packages.")


@contextlib.contextmanager
def _current_folder_on_path() -> Iterator[None]:
    folder = str(Path.cwd())
    sys.path.insert(0, folder)  # an installed command does not have it on the path
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)


def _files_run_by_import(module: str, root: Path) -> Iterator[Path]:
    parts = module.split(".")
    for depth in range(1, len(parts) + 1) if parts[0] not in OUR_PACKAGES else ():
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
