"""Reading Python source for what it does and what it uses. Comments, docstrings and layout leave no trace."""

import ast
import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

_OUR_CLASS = re.compile(r"apl_\w+(\.\w+)+:\w+")
_MAIN_GUARD = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)
_TYPE_HINTS = {(ast.arg, "annotation"), (ast.FunctionDef, "returns")}


class Reading(NamedTuple):
    """What some statements do.

    Attributes:
        digest: A hash of their syntax.
        uses: The dotted names of what they use from the module's top level and from other modules.
        strings: Their string constants.
    """

    digest: str
    uses: frozenset[str]
    strings: frozenset[str]


class Source:
    """A parsed module.

    Args:
        content: Its source.
        name: Its dotted name.
        package: The package from which its relative imports start.

    Attributes:
        aliases: For each name that an import binds, at any depth, the dotted names that it may stand for.
        imports: The dotted name of all that it imports, also inside functions and by `import_module("name")`.

    Raises:
        SyntaxError: If it is not Python.
    """

    def __init__(self, content: bytes, name: str, package: str) -> None:
        self._name, self._package = name, package
        self._body = [each for each in ast.parse(content).body if name == "__main__" or not _is_main_guard(each)]
        self._statements: dict[str, list[ast.AST]] = defaultdict(list)
        self._readings: dict[str, Reading] = {}
        self.aliases: dict[str, set[str]] = defaultdict(set)
        self.imports: set[str] = set()
        self._added_paths: list[ast.expr] = []
        self._locals: dict[str, ast.expr] = {}
        for statement in self._body:
            for defined, node in _definitions(statement):
                self._statements[defined].append(node)
            for node in ast.walk(statement):
                self._note_imports(node)

    @property
    def definitions(self) -> Iterable[str]:
        """The names at its top level. An entry of a dict is also `NAME[key]`, and "" is all that defines no name."""
        return self._statements.keys()

    def definition(self, name: str) -> Reading:
        """Read one of `definitions`, without its type hints, imports, and the text of its errors and warnings."""
        if name not in self._readings:
            self._readings[name] = self._read(self._statements.get(name, ()), trim=True)
        return self._readings[name]

    @functools.cached_property
    def whole(self) -> Reading:
        """All of the module but its `if __name__ == "__main__"` block, which an import does not run."""
        return self._read(self._body, trim=False)

    @property
    def path_changes(self) -> list[list[ast.Constant | ast.Name]]:
        """For each addition to `sys.path`, the constants and global names that it is made of, from left to right."""
        return [list(_pieces(expression, self._locals)) for expression in self._added_paths]

    def _note_imports(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                self.aliases[alias.asname or top].add(alias.name if alias.asname else top)
                self.imports.add(alias.name)
        elif isinstance(node, ast.ImportFrom):
            above = self._package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:
                target = ".".join(filter(None, (above, node.module, alias.name))).removesuffix(".*")
                self.aliases[alias.asname or alias.name].add(target)
                self.imports.add(target)
        elif isinstance(node, ast.Call) and node.args:
            called, first = _dotted(node.func), node.args[0]
            if called.endswith(("import_module", "__import__")) and isinstance(first, ast.Constant):
                self.imports.add(self._package * str(first.value).startswith(".") + str(first.value))
            elif called in ("sys.path.insert", "sys.path.append"):
                self._added_paths.append(node.args[-1])
        elif isinstance(node, ast.Assign) and (name := _dotted(node.targets[0])) not in self._statements:
            self._locals[name] = node.value

    def _read(self, statements: Iterable[ast.AST], *, trim: bool) -> Reading:
        words: list[str] = []
        names, strings = set[str](), set[str]()

        # `ast.dump` would differ between versions of Python, which add fields that are mostly empty.
        def write(node: object) -> None:
            if isinstance(node, list):
                for each in node:
                    write(each)
            elif not isinstance(node, ast.AST):
                words.append(repr(node))
                if isinstance(node, str):
                    strings.add(node)
            elif isinstance(node, ast.Name | ast.Attribute) and (dotted := _dotted(node)):
                words.append(dotted)
                names.add(dotted)
            elif not _is_idle(node, trim):
                words.append(f"({type(node).__name__}")
                if trim and isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
                    write(node.exc.func)
                else:
                    for field, value in ast.iter_fields(node):
                        if value is not None and value != [] and not (trim and (type(node), field) in _TYPE_HINTS):
                            words.append(f"{field}=")
                            write(value)
                words.append(")")

        write(list(statements))
        uses = {text.replace(":", ".") for text in strings if _OUR_CLASS.fullmatch(text)}
        for head, dot, rest in (name.partition(".") for name in names):
            uses |= {f"{target}{dot}{rest}" for target in self.aliases.get(head, ())}
            if head in self._statements:
                uses.add(f"{self._name}.{head}")
        text = " ".join([*words, *(sorted(uses) if trim else ())])
        return Reading(hashlib.sha256(text.encode()).hexdigest(), frozenset(uses), frozenset(strings))


def _definitions(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name, statement
        return
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        yield "", statement
        return
    for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
        for each in target.elts if isinstance(target, ast.Tuple) else [target]:
            yield each.id if isinstance(each, ast.Name) else "", statement
        if isinstance(target, ast.Name) and isinstance(table := statement.value, ast.Dict):
            for key, value in zip(table.keys, table.values, strict=True):
                if isinstance(key, ast.Constant):
                    yield f"{target.id}[{key.value!s}]", value


def _pieces(node: ast.AST, variables: Mapping[str, ast.expr]) -> Iterator[ast.Constant | ast.Name]:
    if isinstance(node, ast.Name) and node.id in variables:
        yield from _pieces(variables[node.id], {name: each for name, each in variables.items() if name != node.id})
    elif isinstance(node, ast.Constant | ast.Name):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _pieces(child, variables)


def _dotted(node: ast.AST) -> str:
    """Spell out `a.b.c`, or return "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _is_idle(node: ast.AST, trim: bool) -> bool:
    if not isinstance(node, ast.Expr):
        return trim and isinstance(node, ast.Import | ast.ImportFrom)
    is_warning = isinstance(node.value, ast.Call) and _dotted(node.value.func) == "warnings.warn"
    return isinstance(node.value, ast.Constant) or (trim and is_warning)


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and not statement.orelse and ast.dump(statement.test) == _MAIN_GUARD
