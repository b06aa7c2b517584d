"""Compiles kernels to machine code. This is the only module that imports Numba, and it uses private API.

Why `numba.njit(cache=True)` is not used, in CPU time with Numba 0.68 on AVX2:

* Search takes 1.3 to 2.1 times as long (12,000 users of Gowalla and Goodreads, 3,000 of WordNet, recall
  0.95), mostly because it counts references to arrays. Only the private option `_nrt` disables that.
* A first run with an empty cache takes 29 s instead of 10 s, and 25 s with `_nrt` disabled, because Numba
  optimises and generates machine code for every helper function, and again in each caller.
* A small run with a warm cache takes longer, because it imports Numba. `cache` has the other differences.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding
from numba import typeof, types
from numba.core import codegen, compiler, compiler_machinery, ir, sigutils, typed_passes
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import intrinsic

from shortlist.kernels.jit.cpu import detect_target
from shortlist.kernels.jit.loader import MachineCode

_TARGET_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def compile_kernel(function: Callable[..., Any], arguments: tuple[Any, ...]) -> MachineCode:
    """Compile `function` for the types of `arguments`, one for each parameter."""
    if len(arguments) != len(inspect.signature(function).parameters):
        raise TypeError(f"Kernel {function.__name__} cannot take {len(arguments)} arguments.")
    dispatcher = _Dispatcher(function, nogil=True)
    dispatcher.compile(tuple(map(typeof, arguments)))
    [result] = dispatcher.overloads.values()
    if result.library.has_dynamic_globals or result.environment.consts:
        raise TypeError(f"Kernel {function.__name__} refers to Python objects, so it cannot be cached.")
    names = result.fndesc
    return MachineCode(result.library._get_compiled_object(), names.llvm_cpython_wrapper_name, names.env_name)


def create_helper(function: Callable[..., Any], **options: Any) -> Any:
    return _Dispatcher(function, no_cpython_wrapper=True, **options)


def create_intrinsic(emit: Callable[..., Any], return_type_name: str) -> Any:
    return_type = sigutils.normalize_signature(f"{return_type_name}()")[1]

    def resolve_signature(typing_context: Any, *argument_types: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def unpack_argument(index: int, numba_type: Any) -> Any:
                value = builder.extract_value(arguments[0], index)
                if isinstance(numba_type, types.Array):
                    return context.make_array(numba_type)(context, builder, value)
                scalar_type = types.float32 if isinstance(numba_type, types.Float) else types.int64
                return context.cast(builder, value, numba_type, scalar_type)

            result = emit(builder, *(unpack_argument(*argument) for argument in enumerate(argument_types)))
            return context.make_tuple(builder, return_type, result) if isinstance(result, tuple) else result

        if any(isinstance(each, types.Array) and each.layout != "C" for each in argument_types):
            return None
        return return_type(types.StarArgTuple.from_types(argument_types)), generate_code

    resolve_signature.__name__ = emit.__name__
    return intrinsic(resolve_signature)


def resolve_type(function: Any) -> Any:
    cpu_target.typing_context.refresh()  # Installs a new intrinsic.
    return cpu_target.typing_context.resolve_value_type(function)


class _Dispatcher(CPUDispatcher):
    def __init__(self, function: Any, **options: Any) -> None:
        super().__init__(function, targetoptions=_TARGET_OPTIONS | options, pipeline_class=_Compiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        keywords = {name: _widen_type(numba_type) for name, numba_type in keywords.items()}
        return super().get_call_template([*map(_widen_type, arguments)], keywords)


def _widen_type(numba_type: Any) -> Any:
    """Map literals and signed integers to one type, so that a helper is not compiled again for each."""
    numba_type = types.unliteral(numba_type)
    return types.int64 if isinstance(numba_type, types.Integer) and numba_type.signed else numba_type


class _Compiler(compiler.CompilerBase):
    def __init__(self, typing_context: Any, _: Any, *arguments: Any) -> None:
        super().__init__(typing_context, _get_target_context(), *arguments)

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_UnsignedIndexPass, typed_passes.NopythonRewrites)
        pipeline.finalize()
        return [pipeline]


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _UnsignedIndexPass(compiler_machinery.FunctionPass):
    """Types array indices as unsigned. Support for negative indices makes search up to 7% slower."""

    _name = "shortlist_unsigned_indices"

    def __init__(self) -> None:  # Abstract in the base class.
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for node, signature in list(state.calltypes.items()):
            is_subscript = isinstance(node, ir.SetItem) or getattr(node, "op", None) == "getitem"
            if is_subscript and isinstance(signature.args[0], types.Array):
                array, index, *value = state.calltypes.pop(node).args
                state.calltypes[node] = signature.replace(args=(array, _to_unsigned(index), *value))
        return True


def _to_unsigned(index_type: Any) -> Any:
    if isinstance(index_type, types.BaseTuple):
        return types.BaseTuple.from_types([*map(_to_unsigned, index_type)])
    return types.uint64 if isinstance(index_type, types.Integer) else index_type


class _CodeLibrary(codegen.JITCodeLibrary):
    """One function's LLVM module. A helper's is not optimised until a kernel links it."""

    _is_kernel = False

    def add_ir_module(self, module: Any) -> None:
        if module.name == "wrapper":  # Only kernels have a CPython wrapper, which unboxes their arguments.
            self._is_kernel = True
            for function in _list_definitions(module.functions):
                function.attributes |= {"optnone", "noinline"}
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        if not self._is_kernel:
            self._finalized = True
            return
        module = self._final_module
        exported_names = {function.name for function in _list_definitions(module.functions)}
        for library in self._collect_callees({}):
            is_helper = isinstance(library, _CodeLibrary)
            callee = library._final_module if is_helper else library._get_module_for_linking()
            module.link_in(callee, preserve=True)
        for function in _list_definitions(module.functions):
            if function.name not in exported_names:
                function.linkage = "internal"  # Lets LLVM remove unused arguments.
        # The hot loops are vectorised by hand. Unrolling the others only increases the compile time.
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = True
        tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        pass_builder = binding.create_pass_builder(self._codegen._tm, tuning)
        pass_builder.getModulePassManager().run(module, pass_builder)
        self._finalize_final_module()

    def _collect_callees(self, callees: dict[Any, None]) -> dict[Any, None]:
        """Add this library's transitive dependencies to the ordered set `callees`, callers first."""
        for library in self._linking_libraries:
            if library not in callees:
                callees[library] = None
                if isinstance(library, _CodeLibrary):
                    library._collect_callees(callees)
        return callees


def _list_definitions(values: Any) -> list[Any]:
    return [value for value in values if not value.is_declaration]


class _CodeGenerator(codegen.JITCPUCodegen):
    _library_class = _CodeLibrary

    def _get_host_cpu_name(self) -> str:
        return detect_target().cpu_name

    def _customize_tm_features(self) -> str:
        return detect_target().features

    def set_env(self, name: str, environment: Any) -> None:
        if self._engine.is_symbol_defined(name):  # A helper has no machine code, and so no symbol.
            super().set_env(name, environment)


@cache
def _get_target_context() -> Any:
    """Return a copy of Numba's CPU context with `_CodeGenerator`. Other users of Numba are unaffected."""
    return cpu_target.target_context.subtarget(_internal_codegen=_CodeGenerator("shortlist"))
