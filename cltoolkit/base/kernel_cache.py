"""Where compiled kernels are kept: in a folder for each CPU type and state of their sources.

numba's own cache looks at a kernel's file alone, so it misses a change to a helper or a constant
from another. And two CPU types that compile at once can take the same file in it.
"""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import platformdirs
import xxhash
from llvmlite import binding
from numba.core import caching, codegen, config

from cltoolkit.base.console import warn_once

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from cltoolkit([\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def cache_for(function: Callable[..., Any]) -> Any:
    """What numba loads `function`'s code from, and saves it to."""
    if _root() is None:
        warn_once(
            "Kernels are compiled on every start, because no cache folder can be written. "
            "Set NUMBA_CACHE_DIR to a writable folder."
        )
        return caching.NullCache()
    return _Cache(function)


@functools.cache
def _root() -> Path | None:
    """The first folder that can be written. Copies of the package share all but the last."""
    chosen = [Path(config.CACHE_DIR, "cltoolkit")] if config.CACHE_DIR else []  # type: ignore
    own = platformdirs.user_cache_path("cltoolkit") / "kernels"
    for folder in (*chosen, own, _PACKAGE / "__pycache__" / "kernels"):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder.absolute()
    return None


@functools.cache
def _target() -> str:
    """A name for the CPU type, and for the compiler whose code runs on it."""
    name = config.CPU_NAME or binding.get_host_cpu_name()  # type: ignore[attr-defined]
    features = config.CPU_FEATURES or codegen.get_host_cpu_features()  # type: ignore
    facts = f"{features} {numba.__version__} {sys.implementation.cache_tag}"
    return f"{name}-{xxhash.xxh64_hexdigest(facts.encode())}"


@functools.cache
def _digest(module: Path) -> str:
    """A hash of `module`, and of each of our modules that it imports, however indirectly."""
    sources = [module]
    digest = xxhash.xxh64()
    for source in sources:
        text, imported = _read(source)
        digest.update(text)
        sources += [path for path in imported if path not in sources]
    return digest.hexdigest()


@functools.cache
def _read(module: Path) -> tuple[bytes, list[Path]]:
    text = module.read_bytes()
    return text, list(dict.fromkeys(_imported(text)))


def _imported(text: bytes) -> Iterator[Path]:
    for dotted, names in _IMPORT.findall(text):
        home = _PACKAGE.joinpath(*dotted.decode().split("."))
        if not home.is_dir():
            yield home.with_suffix(".py")
            continue
        for name in re.findall(r"\w+", names.decode()):
            module = home / f"{name}.py"
            yield module if module.exists() else home / "__init__.py"


class _Locator(caching._CacheLocator):
    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file = file  # numba's warnings name it
        self._line = function.__code__.co_firstlineno

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return os.path.join(str(_root()), _target(), self.get_source_stamp())

    def get_source_stamp(self) -> str:
        return _digest(Path(self._py_file))

    def get_disambiguator(self) -> str:
        return str(self._line)


class _Files(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)  # type: ignore[assignment]


class _Cache(caching.FunctionCache):
    _impl_class = _Files  # type: ignore[assignment]

    def save_overload(self, signature: Any, data: Any) -> None:
        try:
            super().save_overload(signature, data)
        except OSError as error:  # such as a home folder that is over its quota
            warn_once(
                f"Compiled kernels cannot be kept in {_root()} ({error.strerror}), so the next "
                "start compiles them again. Set NUMBA_CACHE_DIR to another folder."
            )
