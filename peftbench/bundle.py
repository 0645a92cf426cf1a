"""Joins the modules of peftbench/core into the text of benchmark_peft.py, with the standard library alone.

The modules end up in one namespace. So they take names from each other only by `from .module import name`, at the top
level, and no two of them may give one name different meanings.
"""

import ast
import builtins
import functools
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

CORE = Path(__file__).with_name("core")
WIDTH = 120
USAGE_MODULE = "command_line.py"  # Its docstring is the file's, which --help shows.

HEADER = """\
#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "torch>=2.10,<2.15",
#   "transformers>=5.17,<5.28",
#   "peft>=0.21,<0.23",
#   "datasets>=4.8.5,<5.3",
#   "lightning-thunder==0.2.7.dev20260201",
#   "looseversion>=1.3,<2",
#   "loguru>=0.7.3,<0.9",
#   "tqdm>=4.66,<5",
# ]
# ///"""
NOTICE = "# Generated from peftbench/core/ by scripts/bundle. Edit the modules there, and not this file."
SHARED_ERRORS = """\
# Where peftbench is installed, its commands raise these too. One `except` must catch both theirs and this file's.
with contextlib.suppress(ImportError):
    from peftbench.core.errors import CompileError, InputError"""
LIBRARIES = 'with importing_libraries(as_program=__name__ == "__main__"):'
ENDING = """\
if __name__ == "__main__":
    sys.exit(main(started=STARTED))"""


class BundleError(Exception):
    """A module would mean something else in the single file."""


class Import(NamedTuple):
    """`import module`, or `from module import name`."""

    module: str
    name: str = ""
    alias: str = ""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_standard(self) -> bool:
        return self.package in sys.stdlib_module_names


@dataclass
class Module:
    path: str  # From the core's folder.
    docstring: str
    code: str = ""  # Without the docstring and the imports.
    names: list[str] = field(default_factory=list)  # That it defines.
    needs: list[str] = field(default_factory=list)  # The paths of the core's modules that it imports.
    imports: list[Import] = field(default_factory=list)  # Of all else.

    @property
    def description(self) -> str:
        return "From a command line to options, and back." if self.path == USAGE_MODULE else self.docstring.strip()


def names_defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = [node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def note_import(statement: ast.Import | ast.ImportFrom, module: Module) -> None:
    if isinstance(statement, ast.Import):
        module.imports += [Import(one.name, alias=one.asname or "") for one in statement.names]
    elif statement.level == 0:
        module.imports += [Import(str(statement.module), one.name, one.asname or "") for one in statement.names]
    elif statement.module is None or any(one.asname for one in statement.names):
        raise BundleError(f"{module.path}:{statement.lineno} must import plain names: from .module import name")
    else:
        folders = module.path.split("/")[: -statement.level]
        module.needs.append("/".join([*folders, *statement.module.split(".")]) + ".py")


def read_module(core: Path, path: str) -> Module:
    source = (core / path).read_text(encoding="utf-8")
    tree = ast.parse(source, path)
    docstring = ast.get_docstring(tree, clean=False)
    if docstring is None:
        raise BundleError(f"{path} needs a docstring, whose first line is its entry in the table of contents.")
    module = Module(path, docstring)
    lines: list[str | None] = list(source.splitlines())
    for statement in tree.body:
        module.names += names_defined(statement)
        is_import = isinstance(statement, (ast.Import, ast.ImportFrom))
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            note_import(statement, module)
        if is_import or statement is tree.body[0]:
            for number in range(statement.lineno - 1, statement.end_lineno or 0):
                lines[number] = None
    module.code = "\n".join(line for line in lines if line is not None).strip()
    return module


def with_needs(paths: Iterable[str], modules: dict[str, Module]) -> list[str]:
    """These modules and all that they import, each after those that it imports."""
    ordered: list[str] = []

    def visit(path: str, importers: tuple[str, ...]) -> None:
        if path in importers:
            raise BundleError(f"These modules import each other: {' -> '.join([*importers, path])}")
        if path not in modules:
            raise BundleError(f"{importers[-1]} imports {path}, which is no module of the core.")
        if path not in ordered:
            for needed in modules[path].needs:
                visit(needed, (*importers, path))
            ordered.append(path)

    for path in paths:
        visit(path, ())
    return ordered


def import_lines(imports: Iterable[Import]) -> list[str]:
    plain: list[str] = []
    names: dict[str, list[str]] = {}
    for one in sorted(set(imports)):
        alias = f" as {one.alias}" if one.alias else ""
        if one.name:
            names.setdefault(one.module, []).append(one.name + alias)
        else:
            plain.append(f"import {one.module}{alias}")
    taken = [f"from {module} import {', '.join(found)}" for module, found in names.items()]
    return sorted([*plain, *taken], key=lambda line: (not line.startswith("from __future__"), line in taken))


def section(module: Module) -> str:
    banner = f"# ---- {module.path} ".ljust(WIDTH, "-")
    comment = [f"# {line}".rstrip() for line in module.description.splitlines()]
    parts = ["\n".join([banner, *comment]), module.code]
    if module.path == "errors.py":
        parts.append(SHARED_ERRORS)
    return "\n\n\n".join(parts)


def contents(modules: list[Module]) -> str:
    width = max(len(module.path) for module in modules)
    entries = [f"#   {module.path:<{width}}  {module.description.splitlines()[0]}" for module in modules]
    return "\n".join([NOTICE, "#", "# Contents. A banner with its path begins each module.", *entries])


@functools.cache
def read_core(core: Path) -> dict[str, Module]:
    paths = sorted(file.relative_to(core).as_posix() for file in core.rglob("[a-z]*.py"))
    return {path: read_module(core, path) for path in paths}


def build(core: Path = CORE) -> str:
    """The run comes first, then what reads the options, and only then the libraries and all that needs them."""
    modules = read_core(core)
    early = with_needs(["startup.py"], modules)
    late = [path for path in with_needs(["run.py", *modules], modules) if path not in ("run.py", *early)]
    imports = [one for module in modules.values() for one in module.imports]
    libraries = import_lines(one for one in imports if not one.is_standard)
    opening = [
        f'{HEADER}\n"""{modules[USAGE_MODULE].docstring}"""',
        contents([modules[path] for path in ("run.py", *early, *late)]),
        "\n".join(import_lines(one for one in imports if one.is_standard)),
    ]
    parts = [
        "\n\n".join(opening),
        *(section(modules[path]) for path in ("run.py", *early)),
        "\n".join([LIBRARIES, textwrap.indent("\n".join(libraries), "    ")]),
        *(section(modules[path]) for path in late),
        ENDING,
    ]
    return "\n\n\n".join(parts) + "\n"


def require_one_namespace(core: Path = CORE) -> None:
    """Refuse what works in the package, and would not once the modules are joined."""
    modules = read_core(core)
    for path in with_needs(["startup.py"], modules):
        if not all(one.is_standard for one in modules[path].imports):
            raise BundleError(f"{path} runs before the libraries are imported, so it can use only Python's own.")
    meanings = dict.fromkeys(dir(builtins), "Python itself")
    for module in modules.values():
        bound = dict.fromkeys(module.names, module.path)
        for one in module.imports:
            whole = f"{one.module}.{one.name}".rstrip(".")
            bound[one.alias or one.name or one.package] = whole if one.alias or one.name else one.package
        for name, meaning in bound.items():
            if meanings.setdefault(name, meaning) != meaning:
                raise BundleError(f"{name} is from both {meanings[name]} and {meaning}. Rename one.")
        if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(ast.parse(module.code))):
            raise BundleError(f"{module.path} imports from the core below its top level. Move that import up.")
        if any(one.package == "peftbench" for one in module.imports):
            raise BundleError(f"{module.path} imports peftbench. Use a relative import, or load_addon.")
