"""Runs generated kernels on CPU memory, so that they can be tested without a GPU.

Triton's own interpreter patches `triton.language` for the whole process, and needs `TRITON_INTERPRET` set
before Triton is imported. This module drives the same type checker and numpy back end without either: a
kernel's globals are stand-ins that pass our back end to Triton's builtins as their `_semantic` argument.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import textwrap
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import ASTTransformer, InterpretedFunction, TensorHandle

from eagerlayout.codegen.source import KernelSource, Parameter
from eagerlayout.codegen.triton import rt
from eagerlayout.codegen.triton.interpreter_builder import Array, Builder, make_handle, program, storage_type

Launcher = Callable[[tuple[int, int], Sequence[int | float]], None]


def interpret(source: KernelSource) -> Launcher:
    """A function that runs the kernel, given a grid and a value for each parameter (a pointer's address).

    It checks each value against its parameter's divisibility, which the compiled kernel takes on trust.
    """
    _undo_leaked_patches()
    _bind_tensor_methods()
    scope = {"triton": triton, "tl": tl, "libdevice": libdevice, "rt": rt}
    # Tracebacks then quote the kernel's lines.
    filename = f"<kernel {source.digest[:12]}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    kernel = _define(source.text, source.name, filename, scope)
    weakref.finalize(kernel, linecache.cache.pop, filename, None)
    types = [tl.str_to_ty(parameter.type, None) for parameter in source.parameters]

    def launch(grid: tuple[int, int], values: Sequence[int | float]) -> None:
        if len(values) != len(types):
            raise TypeError(f"{source.name} takes {len(types)} values, got {len(values)}")
        _undo_leaked_patches()
        with np.errstate(all="ignore"):
            arguments = list(map(_argument, source.parameters, types, values))
            for y in range(grid[1]):
                for x in range(grid[0]):
                    program.set(((x, y, 0), (*grid, 1)))
                    kernel(*arguments)

    return launch


class _Value(tl.tensor):
    """A Triton tensor whose operators and methods run on our back end."""

    def __init__(self, handle: TensorHandle | None, type: tl.dtype) -> None:
        scalar = type.scalar
        if handle is not None and handle.dtype is not scalar:
            # Triton's IR has no unsigned types, so the back end may have labelled the bits as signed.
            handle = TensorHandle(handle.data.view(storage_type(scalar)), scalar)
        super().__init__(handle, type)

    def __bool__(self) -> bool:
        # Triton itself writes `if mask` to ask whether there is one.
        return bool(self.type.is_block() or self.handle.data.item())


class _Semantic(TritonSemantic):
    tensor = _Value

    def to_tensor(self, x: Any, check_type: bool = True) -> Any:
        return super().to_tensor(_adopt(x), check_type)


_semantic = _Semantic(Builder())


def _argument(parameter: Parameter, dtype: tl.dtype, value: int | float) -> _Value:
    if parameter.divisibility > 1 and value % parameter.divisibility:
        raise ValueError(f"{parameter.name} must be a multiple of {parameter.divisibility}, got {value}")
    numbers = np.array([value], np.float64 if dtype.is_floating() else storage_type(dtype))
    return _Value(make_handle(numbers, dtype), dtype)


def _block(data: Array, dtype: tl.dtype) -> _Value:
    # The back end holds a scalar as an array of one element.
    type = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return _Value(TensorHandle(np.atleast_1d(data), dtype), type)


def _reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """`tl.reduce` as a tree: each step combines the two halves of the whole block."""
    values = input if isinstance(input, tuple) else (input,)
    dtypes = [value.dtype for value in values]
    ufunc = None if dtypes[0].is_bf16() else _UFUNCS.get(combine_fn)

    def combine(*halves: Array) -> list[Array]:
        if ufunc:
            return [ufunc(*halves)]
        results = combine_fn(*map(_block, halves, dtypes * 2))
        return [result.handle.data for result in (results if isinstance(results, tuple) else (results,))]

    arrays = [value.handle.data for value in values]
    dimensions = tuple(range(arrays[0].ndim))
    axes = dimensions if axis is None else (dimensions[axis],)
    for dimension in axes:
        before, size = (slice(None),) * dimension, arrays[0].shape[dimension]
        while size := size // 2:
            halves = [(*before, slice(size)), (*before, slice(size, None))]
            arrays = combine(*(array[half] for half in halves for array in arrays))
    results = tuple(map(_block, (array.squeeze(() if keep_dims else axes) for array in arrays), dtypes))
    return results if isinstance(input, tuple) else results[0]


def _static_range(*bounds: Any, step: int = 1) -> range:
    return range(*bounds) if len(bounds) != 2 else range(bounds[0], bounds[1], step)


def _range(start: Any, stop: Any = None, step: Any = 1, **_hints: object) -> Iterator[_Value]:
    """A loop's counter is a scalar of the bounds' common type, as it is when compiled."""
    bounds = [
        _semantic.to_tensor(bound) for bound in ((0, start, step) if stop is None else (start, stop, step))
    ]
    dtype = functools.reduce(_semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    for counter in range(*(bound.handle.data.item() for bound in bounds)):
        yield _semantic.scalar_constant(counter, dtype)


def _static_assert(condition: object, message: str = "") -> None:
    if not condition:
        raise AssertionError(message)


# The parts of `triton.language` that only the compiler's code generator can evaluate.
_REPLACEMENTS: dict[str, object] = {
    "reduce": _reduce,
    "range": _range,
    "static_range": _static_range,
    "static_assert": _static_assert,
    **dict.fromkeys(("multiple_of", "max_contiguous", "max_constancy"), lambda input, values: input),
}


class _Module:
    """A module as a kernel sees it."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if self._module in (tl, tl.core) and name in _REPLACEMENTS:
            member = _REPLACEMENTS[name]
        else:
            member = _stand_in(getattr(self._module, name))
        setattr(self, name, member)
        return member


_module = functools.cache(_Module)


def _stand_in(member: Any) -> Any:
    """What a kernel gets in place of a global or a module's attribute."""
    if isinstance(member, ModuleType):
        return _module(member)
    if isinstance(member, triton.JITFunction | InterpretedFunction):
        return _device_function(member.fn)
    if tl.core.is_builtin(member):
        return lambda *args, **kwargs: _adopt(member(*args, **{**kwargs, "_semantic": _semantic}))
    return member


def _adopt(result: Any) -> Any:
    """Some builtins construct their result directly, not through the semantic."""
    if type(result) is tl.tensor:
        return _Value(result.handle, result.type)
    return tuple(map(_adopt, result)) if isinstance(result, tuple) else result


@functools.cache
def _bind_tensor_methods() -> None:
    for name, member in vars(tl.tensor).items():
        if callable(member) and (method := _stand_in(member)) is not member:
            setattr(_Value, name, method)


@functools.cache
def _device_function(function: Any) -> Callable[..., Any]:
    """Defined on its first call: most of Triton's standard library is never used."""

    @functools.cache
    def definition() -> Callable[..., Any]:
        code = function.__code__
        text = "\n" * (code.co_firstlineno - 1) + textwrap.dedent(inspect.getsource(function))
        return _define(text, code.co_name, code.co_filename, function.__globals__)

    return lambda *args, **kwargs: definition()(*args, **kwargs)


# The usual ways to combine in a reduction, which need no type checks at each step.
_UFUNCS: dict[object, np.ufunc] = {
    _stand_in(tl.standard._sum_combine): np.add,
    _stand_in(rt.maximum): np.maximum,
    _stand_in(rt.minimum): np.minimum,
}


def _logical(method: str, *operands: Callable[[], Any]) -> Any:
    """`and` or `or`: elementwise on tensors, while a constant may settle the result early."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, _Value):
            tensors.append(value)
        elif bool(value) == (method == "logical_or"):
            return value
    return functools.reduce(getattr(_Value, method), tensors) if tensors else value


def _not(value: Any) -> Any:
    return _semantic.not_(value) if isinstance(value, _Value) else not value


class _Transformer(ASTTransformer):
    """Gives the compiler's meaning to syntax that no method can overload.

    The base class makes `x = 1` a scalar, by calling the global `interpreter_semantic`.
    """

    def visit_Assign(self, node: ast.Assign) -> Any:
        node.value = self.visit(node.value)
        return super().visit_Assign(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        method = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_arguments, self.visit(value)) for value in node.values]
        return ast.Call(ast.Name("_logical", ast.Load()), [ast.Constant(method), *operands], [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        node.operand = self.visit(node.operand)
        is_not = isinstance(node.op, ast.Not)
        return ast.Call(ast.Name("_not", ast.Load()), [node.operand], []) if is_not else node


def _define(text: str, name: str, filename: str, scope: dict[str, Any]) -> Callable[..., Any]:
    """The `@triton.jit` function in `text` as plain Python, with stand-ins for the globals it names."""
    tree = ast.parse(text, filename)
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            statement.decorator_list = []
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    namespace = {name: _stand_in(scope[name]) for name in names & scope.keys()}
    namespace.update(range=_range, interpreter_semantic=_semantic, _logical=_logical, _not=_not)
    exec(compile(ast.fix_missing_locations(_Transformer().visit(tree)), filename, "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


def _undo_leaked_patches() -> None:
    """Restores `tl.core`, which Triton's interpreter leaves bound to its own back end after a device call.

    Builtins call one another through that module, so a user's interpreted kernel would otherwise change how
    ours round. Triton patches it again whenever it needs to.
    """
    if tl.core.is_builtin(tl.core.cast):
        return
    for name, patch in list(vars(tl.core).items()):
        if inspect.isfunction(patch) and tl.core.is_builtin(
            original := (patch.__kwdefaults__ or {}).get("member")
        ):
            setattr(tl.core, name, original)
