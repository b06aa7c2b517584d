"""Loads a kernel's machine code without importing Numba, which would cost a small run a fifth of its time."""

import ctypes
import hashlib
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import machinery, util
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding

from shortlist.kernels.jit.cpu import detect_target

# Numba's CPython wrapper: (closure, arguments, keywords).
_WRAPPER_TYPE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_COMPILER_VARIABLES = ("NUMBA_OPT", "NUMBA_BOUNDSCHECK", "SHORTLIST_PRIMITIVE")

_engines: list[Any] = []  # Each owns the memory of one kernel.


class MachineCode(NamedTuple):
    object_file: bytes
    wrapper_symbol: str
    environment_symbol: str  # A pointer that the wrapper requires to be non-null, but does not dereference.


def load_function(code: MachineCode) -> Callable[[tuple[Any, ...]], Any]:
    """Return a function of the kernel's argument tuple."""
    _register_symbols()
    machine = binding.Target.from_triple(detect_target().triple).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    ctypes.c_void_p.from_address(engine.get_global_value_address(code.environment_symbol)).value = id(None)
    _engines.append(engine)
    wrapper = _WRAPPER_TYPE(engine.get_function_address(code.wrapper_symbol))
    return lambda arguments: wrapper(None, arguments, None)


@cache
def describe_platform() -> tuple[Any, ...]:
    """Return all that machine code depends on, besides a kernel's sources and argument types."""
    numba_version = hashlib.sha256((_find_numba_directory() / "_version.py").read_bytes()).hexdigest()
    versions = (sys.implementation.cache_tag, np.__version__, numba_version, llvmlite.__version__)
    return versions, [os.environ.get(name, "") for name in _COMPILER_VARIABLES], detect_target()


def _find_numba_directory() -> Path:
    spec = util.find_spec("numba")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'numba'", name="numba")
    return Path(spec.origin).parent


@cache
def _register_symbols() -> None:
    """Give LLVM the addresses of Numba's C helpers, such as the one that unboxes an array."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    spec = machinery.PathFinder.find_spec("_helperlib", [str(_find_numba_directory())])
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'numba._helperlib'", name="numba._helperlib")
    helpers = util.module_from_spec(spec)
    spec.loader.exec_module(helpers)
    for name, address in helpers.c_helpers.items():
        binding.add_symbol(f"numba_{name}", address)
