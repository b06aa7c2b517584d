"""The kernel decorators.

Kernels are serial, release the GIL and use strict IEEE arithmetic. They cannot allocate or return arrays, and
their array indices must not be negative. Numba is imported only if a kernel is not in the cache.
"""

import hashlib
import inspect
import pickle
import threading
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from shortlist.kernels.jit.cache import hash_module_sources, read_kernel, write_kernel
from shortlist.kernels.jit.loader import MachineCode, describe_platform, load_function

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALAR_DTYPES = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    type(None): None,
}


def kernel(function: Function) -> Function:
    """Decorate a function that Python calls. It is compiled on the first call, and cached on disk."""
    return cast(Function, _Kernel(function))


def inner(function: Function) -> Function:
    """Decorate a helper function that is inlined into the kernels that call it."""
    return cast(
        Function, _Helper(function, lambda backend: backend.create_helper(function, forceinline=True))
    )


def outlined(function: Function) -> Function:
    """Decorate a helper function that is too large to inline into each caller."""
    return cast(Function, _Helper(function, lambda backend: backend.create_helper(function)))


def define_intrinsic(emit: Callable[..., Any], return_type: str) -> Any:
    """Return a helper whose LLVM IR `emit(builder, *arguments)` writes. `return_type` names a Numba type."""
    return _Helper(emit, lambda backend: backend.create_intrinsic(emit, return_type))


def _import_backend() -> Any:
    from shortlist.kernels.jit import backend

    return backend


class _Helper:
    """Stands for a Numba function, which is created when a kernel that calls it is compiled."""

    def __init__(self, function: Any, create_function: Callable[[Any], Any]) -> None:
        self.py_func = function
        self._create_function = create_function

    @cached_property
    def _numba_type_(self) -> Any:
        self._function = self._create_function(_import_backend())  # Its type holds only a weak reference.
        return _import_backend().resolve_type(self._function)


class _Kernel(_Helper):
    """Dispatches on the argument types. Another kernel calls it as a helper."""

    def __init__(self, function: Any) -> None:
        super().__init__(function, lambda backend: backend.create_helper(function))
        self._has_optional_parameters = (
            function.__defaults__ or function.__code__.co_flags & inspect.CO_VARARGS
        )
        self._overloads: dict[Hashable, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or self._has_optional_parameters:
            bound = inspect.signature(self.py_func).bind(*arguments, **keywords)
            bound.apply_defaults()
            arguments = tuple(bound.arguments.values())
        signature = _describe_type(arguments)
        if signature not in self._overloads:
            with self._lock:
                if signature not in self._overloads:
                    self._overloads[signature] = load_function(self._get_machine_code(signature, arguments))
        return self._overloads[signature](arguments)

    def _get_machine_code(self, signature: Hashable, arguments: tuple[Any, ...]) -> MachineCode:
        function = self.py_func
        if not function.__module__.startswith("shortlist."):  # The key covers only this package's sources.
            return cast(MachineCode, _import_backend().compile_kernel(function, arguments))
        source = (function.__module__, function.__qualname__, hash_module_sources(function.__module__))
        digest = hashlib.sha256(repr((source, signature, describe_platform())).encode()).hexdigest()
        file_name = f"{function.__name__}-{digest[:32]}.kernel"
        if (payload := read_kernel(file_name)) is None:
            payload = pickle.dumps(_import_backend().compile_kernel(function, arguments))
            write_kernel(file_name, payload)
        return cast(MachineCode, pickle.loads(payload))


def _describe_type(value: Any) -> Hashable:
    """Return a key that is equal for two values only if Numba gives them the same machine representation."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
        return value.dtype, value.ndim, layout, flags.writeable
    if isinstance(value, tuple):
        return getattr(value, "_fields", None), *map(_describe_type, value)
    return value.dtype if isinstance(value, np.generic) else _SCALAR_DTYPES[type(value)]
