"""Reads the user's own modules from their files, without running them."""

import ast
import importlib.util
import os
import sys
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quintain.engine.executors.user_code import is_module, is_own_file, namespace
from quintain.engine.udfs.syntax import as_json, parse


@dataclass(frozen=True)
class SourceFile:
    # The package that its relative imports start from.
    package: str
    text: str
    statements: list[ast.stmt]

    @classmethod
    def read(cls, path: str, package: str) -> "SourceFile":
        try:
            with tokenize.open(path) as file:
                return cls(package, text := file.read(), parse(text).body)
        except (OSError, SyntaxError, ValueError):  # importing it would fail, which the UDF may well allow for
            return cls(package, "", [])


def _top_level(name: str) -> tuple[str | None, list[str]]:
    """Returns a top-level module's file, and the folders of its submodules."""
    if is_module(loaded := sys.modules.get(name)):
        return namespace(loaded).get("__file__"), list(namespace(loaded).get("__path__") or ())  # type: ignore[arg-type]
    spec = importlib.util.find_spec(name)  # which imports nothing for a name without dots
    return (
        (spec.origin if spec.has_location else None, list(spec.submodule_search_locations or ()))
        if spec
        else (None, [])
    )


def _own_files(name: str) -> Iterator[tuple[str, str]]:
    """Yields the user's files that importing this name would run, each with its module's name."""
    module, *parts = name.split(".")
    file, folders = _top_level(module)
    while True:
        if file and file.endswith(".py") and is_own_file(file):
            yield module, file
        if not parts or not (folders := [each for each in folders if is_own_file(each)]):
            return
        module += f".{(part := parts.pop(0))}"
        places = [os.path.join(folder, part) for folder in folders]
        files = (each for place in places for each in (os.path.join(place, "__init__.py"), f"{place}.py"))
        file, folders = next(filter(os.path.isfile, files), None), list(filter(os.path.isdir, places))


def imported_names(module: str, members: Iterable[str], level: int, package: str | None) -> list[str]:
    """Returns the modules that one import statement may load. A member may be a submodule."""
    try:
        name = importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return []
    return [name, *(f"{name}.{member}" for member in members if member != "*")]


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            yield from (alias.name for alias in each.names)
        elif isinstance(each, ast.ImportFrom):
            yield from imported_names(each.module or "", [alias.name for alias in each.names], each.level, package)


def _read_new(names: Iterable[str], files: dict[str, SourceFile]) -> list[SourceFile]:
    new = {module: path for name in names for module, path in _own_files(name) if module not in files}
    for module, path in new.items():
        files[module] = SourceFile.read(path, module if Path(path).stem == "__init__" else module.rpartition(".")[0])
    return [files[module] for module in new]


def _defines(statement: ast.stmt) -> list[str]:
    """Returns the names that a statement is there to define. None for one that may have other effects."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [] if statement.decorator_list else [statement.name]  # a decorator may register it somewhere
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(each.asname or each.name).partition(".")[0] for each in statement.names if each.name != "*"]
    if isinstance(statement, ast.Assign) and all(isinstance(each, ast.Name) for each in statement.targets):
        return [ast.unparse(each) for each in statement.targets]
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
        return [statement.target.id]
    return []


def _uses(statement: ast.stmt) -> set[str]:
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    return {getattr(each, fields[type(each)]) for each in ast.walk(statement) if type(each) in fields}


def _never_runs(statement: ast.stmt) -> bool:
    is_main = isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
    return is_main and not statement.orelse  # type: ignore[attr-defined]


def reached_code(modules: Iterable[str], names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yields the statements of these modules, and of those that they import, which these names lead to.

    Each is given as JSON, with a name that the user would know it by. Installed packages are left out.
    """
    files: dict[str, SourceFile] = {}
    _read_new(modules, files)
    wanted, reached = set(names), set()
    while new := [
        (file, statement)
        for file in files.values()
        for statement in file.statements
        if statement not in reached and not _never_runs(statement)
        if not (defined := _defines(statement)) or wanted.intersection(defined)
    ]:
        for file, statement in new:
            reached.add(statement)
            wanted |= _uses(statement)
            _read_new(_imports(statement, file.package), files)
    for module in sorted(files):
        # The module's own code changes these, so their values depend on whether it has run yet.
        nodes = [node for statement in files[module].statements for node in ast.walk(statement)]
        stores = Counter(each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        rebound = {name for name, count in stores.items() if count > 1}
        for place, statement in enumerate(
            each for each in files[module].statements if each in reached and as_json([each])
        ):
            is_constant = isinstance(statement, ast.Assign | ast.AnnAssign) and _defines(statement)
            kind = f"constant {_defines(statement)[0]}" if is_constant else f"module {module}"
            title = f"helper {statement.name}" if hasattr(statement, "name") else kind
            yield title, [module, place, as_json(statement)]
            if is_constant and _defines(statement)[0] not in rebound and (changed := _changed_value(module, statement)):
                yield title, changed


def _changed_value(module: str, statement: Any) -> str | None:
    """Returns a plain setting that the program has given another value since it imported the module."""
    loaded = sys.modules.get(module)
    if not is_module(loaded) or not isinstance(statement.value, ast.Constant) or statement.value.value is None:
        return None
    value = namespace(loaded).get(_defines(statement)[0])  # type: ignore[arg-type]
    return repr(value) if type(value) in (bool, int, float, str) and value != statement.value.value else None


@dataclass(frozen=True)
class Home:
    """The folder of code that works out paths from `__file__`. Those differ from machine to machine."""

    folder: str
    # The code, with the user's modules that it imports.
    text: str

    @classmethod
    def of(cls, attributes: dict[str, Any]) -> "Home | None":
        """Returns the home of the module with these globals, or None if its code never uses `__file__`."""
        if not isinstance(path := attributes.get("__file__"), str) or not is_own_file(path):
            return None
        files = {"": SourceFile.read(path, attributes.get("__package__") or "")}
        unread = list(files.values())
        while unread:
            file = unread.pop()
            unread += _read_new((name for each in file.statements for name in _imports(each, file.package)), files)
        text = "\n".join(file.text for file in files.values())
        return cls(os.path.dirname(os.path.abspath(path)), text) if "__file__" in text else None

    def relative(self, path: str) -> str | None:
        """Returns the path from this folder, if it lies in or near it and the code does not spell that place out."""
        if not os.path.isabs(path):
            return None
        shared, folder = max(
            (os.path.commonpath([path, each]), each) for each in (self.folder, os.path.realpath(self.folder))
        )
        spelt = any(f"{quote}{shared}" in self.text for quote in "'\"")
        return None if shared == os.sep or spelt else os.path.relpath(path, folder)
