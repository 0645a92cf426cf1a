"""Which of our code runs: where the single file is, and the hashes that a result records."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

from loguru import logger

from .addon_loader import addons_in_use, importing_from_working_folder
from .options import Options


def in_package() -> bool:
    """Whether this code runs as peftbench.core, and not as the single file."""
    return __package__ == "peftbench.core"


def script_path() -> Path:
    """The single file. It is installed beside the package."""
    here = Path(__file__).absolute()
    return here.parents[2] / "benchmark_peft.py" if in_package() else here


def source_hash(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def script_hash() -> str:
    """The hash of the single file. The package gives that of the file that it builds, so the same code has one hash."""
    if not in_package():
        return source_hash([script_path()])
    text = importlib.import_module("peftbench.bundle").build()
    return hashlib.sha256(text.encode()).hexdigest()


def warn_if_script_is_stale() -> None:
    """Ranks and trials are processes of the single file, also when the package starts them."""
    if source_hash([script_path()]) != script_hash():
        logger.warning(f"{script_path()} will run, and it is not what peftbench/core/ builds. Run scripts/bundle.")


def source_files(module: str) -> list[Path]:
    """Those of a module or a package, which is not imported. Empty if it is not installed."""
    with contextlib.suppress(ImportError, ValueError):
        if found := importlib.util.find_spec(module):
            inside = [file for folder in found.submodule_search_locations or () for file in Path(folder).rglob("*.py")]
            return sorted(inside) or [Path(str(found.origin))]
    return []


def own_kernels_files(spec: str) -> list[Path]:
    """Those of the module or package that --kernels names."""
    if ":" not in spec:
        return []
    package = spec.partition(":")[0].partition(".")[0]
    with importing_from_working_folder():
        return [file for file in source_files(package) if file.is_file()]


def own_kernels_hash(spec: str) -> dict[str, str]:
    """So that runs before and after an edit are no repeats."""
    with contextlib.suppress(OSError):
        if files := own_kernels_files(spec):
            return {"kernels_sha256": source_hash(files)}
    return {}  # It has no source file.


def imported_modules(file: Path) -> Iterator[str]:
    """The whole names of what its import statements take. None for a file that is not Python's source."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def addons_of_own_kernels(spec: str) -> list[str]:
    """Those that they import, as to call `fp8.apply`. No flag names these."""
    modules = [name for file in own_kernels_files(spec) for name in imported_modules(file)]
    return sorted({name.split(".")[2] for name in modules if name.startswith("peftbench.addons.")})


def addon_hashes(options: Options) -> dict[str, str]:
    """One for each add-on that shapes the timed steps. Each also covers the code that the add-ons share."""
    names = [*addons_in_use(options), *addons_of_own_kernels(options.kernels)]
    if options.dataset:
        names.append("data_files")
    return hashes_of_addons(names)


def hashes_of_addons(names: list[str]) -> dict[str, str]:
    found = {}
    for name in names:
        if files := source_files(f"peftbench.addons.{name}"):
            shared = [source_files("peftbench.addons")[0], *source_files("peftbench.addons.compat")]
            found[f"{name}_sha256"] = source_hash([*shared, *files])
    return found


def extension_hashes(options: Options) -> dict[str, str]:
    """Of all that runs in the steps and is neither the single file nor a library."""
    return addon_hashes(options) | own_kernels_hash(options.kernels)
