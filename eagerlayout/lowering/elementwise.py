"""Lowers the ops in ops/pointwise.py to nodes: type promotion, scalars, and in-place and `out=` forms."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..ir.program import HALVES, Primitive, widened
from ..ir.scalar import FIRST, Call, Expression, Function, Operand, rounded
from . import table
from .primitives import Replay, Role, Source
from .reasons import Reason
from .strides import Strides
from .symbols import Number, Tensor, Value
from .trace import Trace

aten = torch.ops.aten

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}
ALL = NUMBERS | {torch.bool}

# While a write's kernel compiles, ATen computes it out of place. A larger tensor may leave no room for that.
MAX_UPDATED_ELEMENTS = 1 << 26

# Arguments that stay boolean whatever the op computes in.
_CONDITIONS = ("condition", "mask")


@dataclass(frozen=True)
class Site:
    """What a formula may depend on, besides its operands."""

    trace: Trace
    # The dtype that the op computes in.
    dtype: torch.dtype
    arguments: Mapping[str, Any]

    @property
    def on_gpu(self) -> bool:
        return self.trace.target.on_gpu

    @property
    def in_cpp(self) -> bool:
        return self.trace.target.in_cpp

    def rounded(self, expression: Expression) -> Expression:
        """For the few GPU kernels that round in the middle of an op."""
        return rounded(expression, self.dtype) if self.on_gpu else expression


# Takes, by name, any of the op's arguments and `site`. A tensor or a scalar comes as an `Expression`, and an
# option or a fixed number as it is.
Formula = Callable[..., Expression]


@dataclass(frozen=True)
class Pointwise:
    op: table.Op
    formula: Formula
    dtypes: frozenset[torch.dtype] = FLOATS
    # Whether the result is boolean, so that the op computes in its operands' common dtype.
    predicate: bool = False
    # Whether it is bit-identical to eager.
    exact: bool = False
    # Whether eager's CPU kernel treats a NaN or a tie of zeros differently in the last elements of a loop, so
    # that a C++ kernel is not exact.
    varies_on_cpu: bool = False
    # The dtypes in which eager's CPU kernel rounds in a way of its own, which no C++ kernel repeats.
    stock_on_cpu: frozenset[torch.dtype] = frozenset()
    # Whether a scalar keeps float32's precision in a half-precision op: on the GPU, and on the CPU.
    wide_scalars: tuple[bool, bool] = (True, True)
    strides: Strides = Strides.ITERATOR
    # The arguments that `strides` looks at, if not all the tensors in order. A number counts as 0-dim.
    order: tuple[str, ...] = ()
    # The arguments that it is affine in, each with the one that must be zero to make it linear, if any.
    affine: Mapping[str, str | None] = field(default_factory=dict)
    role: Role = Role.OTHER
    # Rewrites the arguments of the program's own calls, and may return another op to take them.
    special: Callable[[Trace, dict[str, Any]], table.Op | None] | None = None


POINTWISE: dict[table.Op, Pointwise] = {}


def _sample(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.wrapped:
        argument = argument.trace.host_value(argument)
    if isinstance(argument, Value | Tensor):
        return torch.ones((1,) * argument.rank, dtype=argument.dtype, device="cpu")
    if isinstance(argument, Number):
        dtype = argument.tensor_dtype
        return argument.type(1) if dtype is None else torch.ones((), dtype=dtype, device="cpu")
    return argument


def probe(trace: Trace, op: table.Op, arguments: Mapping[str, Any]) -> torch.Tensor:
    samples = {name: _sample(argument) for name, argument in arguments.items()}
    positional = [samples.pop(argument.name) for argument in op._schema.arguments if not argument.kwarg_only]
    return trace.probe(lambda: op(*positional, **samples))


def require_representable(trace: Trace, number: Number, dtype: torch.dtype) -> None:
    """Eager raises for some scalars that a dtype cannot hold, and wraps others around."""
    if dtype.is_floating_point:
        largest = torch.finfo(dtype).max
        if dtype == torch.float16 or (dtype != torch.float64 and number.type is float):
            trace.require(
                (number >= -largest) & (number <= largest) | (number == math.inf) | (number == -math.inf),
                reason=Reason.NUMBER_RANGE,
            )
        return
    trace.insist(number.type is not float, Reason.DTYPE)
    if dtype != torch.int64 and number.type is not bool:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        trace.require(number >= low, number <= high, reason=Reason.NUMBER_RANGE)


def _is_tensor(argument: torch.Argument) -> bool:
    return "Tensor" in str(argument.type)


def _variant(op: table.Op, suffix: str, extra: Sequence[str]) -> table.Op | None:
    """The overload of the op's name plus `suffix` that takes the same arguments plus `extra`."""

    def signature(schema: torch.FunctionSchema) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in schema.arguments]

    packet = getattr(aten, op._opname + suffix, None)
    wanted = [*signature(op._schema), *((name, "Tensor") for name in extra)]
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    found = [each for each in overloads if signature(each._schema) == wanted and each._schema.is_mutable]
    return found[0] if found else None


@functools.cache
def in_place_variant(op: table.Op) -> table.Op | None:
    # `mul_.Scalar` passes its scalar first, where the CPU's half-precision kernel rounds it.
    return None if op is aten.mul.Scalar else _variant(op, "_", ())


@functools.cache
def out_variant(op: table.Op) -> table.Op | None:
    return _variant(op, "", ("out",))


@functools.cache
def _direct_out_variant(op: table.Op) -> table.Op | None:
    """Leaves out the `out=` overloads that torch generates, which only call `op` and copy its result."""
    variant = out_variant(op) or _variant(op, "", ("grad_input",))
    return variant if variant and torch.Tag.generated not in variant.tags else None


def apply(trace: Trace, op: table.Op, *args: Any, **kwargs: Any) -> Value:
    """A node for a pointwise op on values and numbers. A plain Python number becomes part of the kernel."""
    schema = op._schema.arguments
    arguments: dict[str, Any] = {each.name: each.default_value for each in schema if each.has_default_value()}
    arguments.update(zip((each.name for each in schema), args, strict=False), **kwargs)
    for each in schema:
        if _is_tensor(each) and isinstance(arguments[each.name], int | float):
            arguments[each.name] = trace.number(arguments[each.name])
    return _build(trace, POINTWISE[op], arguments, checked=False)


def cast(trace: Trace, value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    # What a float outside a narrow integer's range becomes differs from compiler to compiler.
    trace.insist(
        value.dtype not in FLOATS or dtype not in (torch.uint8, torch.int8, torch.int16), Reason.DTYPE
    )
    fixed = (dtype, None, None, None, False, None)
    arguments = ((Source.INPUT, 0, None), *((Source.FIXED, 0, each) for each in fixed))
    primitive = Primitive("cast", FIRST, (dtype,), (), dtype)
    return trace.apply(primitive, Replay(aten._to_copy.default, arguments, None, 1, Role.CAST), [value], [])


def _only_chooses(expression: Expression) -> bool:
    match expression:
        case Call(Function.WHERE, (_, Operand(), Operand())):
            return True
    return False


def _build(trace: Trace, row: Pointwise, arguments: Mapping[str, Any], *, checked: bool) -> Value:
    result = probe(trace, row.op, arguments).dtype
    dtype = result
    if row.predicate:
        operands = [_sample(each) for each in arguments.values() if isinstance(each, Value | Number)]
        dtype = torch.result_type(operands[0], operands[-1])
    trace.insist(dtype in row.dtypes, Reason.DTYPE)
    scalar_dtype = widened(dtype) if row.wide_scalars[not trace.target.on_gpu] else dtype

    inputs = {name: each for name, each in arguments.items() if isinstance(each, Value)}
    scalars = {name: each for name, each in arguments.items() if isinstance(each, Number)}
    trace.insist(bool(inputs), Reason.HOST_SCALAR)
    if dtype in FLOATS and not any(each.dtype in FLOATS for each in inputs.values()):
        # The ATen fallback may run later, under another default dtype.
        inputs = {
            name: each if name in _CONDITIONS else cast(trace, each, dtype) for name, each in inputs.items()
        }
    if checked:
        for number in scalars.values():
            require_representable(trace, number, dtype)
    sources: list[tuple[Source, int, object]] = []
    for argument in row.op._schema.arguments:
        name = argument.name
        if name in inputs:
            sources.append((Source.INPUT, list(inputs).index(name), None))
        elif name in scalars:
            host_dtype = scalars[name].tensor_dtype
            source = Source.FLOAT if str(argument.type) == "float" else Source.SCALAR
            if _is_tensor(argument):
                source = Source.WRAPPED_NUMBER if host_dtype is None else Source.HOST_TENSOR
            sources.append((source, list(scalars).index(name), host_dtype))
        else:
            sources.append((Source.FIXED, 0, arguments[name]))

    known = {**arguments, "site": Site(trace, dtype, arguments)}
    known |= {name: Operand(position) for position, name in enumerate([*inputs, *scalars])}
    wanted = inspect.signature(row.formula).parameters
    expression = row.formula(**{name: known[name] for name in wanted if name in known})
    # Rounding could change a NaN's bits, which a choice between operands of the result's dtype keeps.
    chooses = _only_chooses(expression) and (not scalars or scalar_dtype == dtype)
    primitive = Primitive(
        row.op._opname.strip("_"),
        expression if row.predicate or chooses else rounded(expression, dtype),
        tuple(torch.bool if name in _CONDITIONS else dtype for name in inputs),
        (scalar_dtype,) * len(scalars),
        result,
    )
    overwrites = sources[0][:2] == (Source.INPUT, 0)
    plain_sum = len(inputs) == 2 and not scalars
    replay = Replay(
        row.op,
        tuple(sources),
        in_place_variant(row.op) if overwrites else None,
        sum(1 << position for position, name in enumerate(inputs) if name in row.affine),
        row.role if row.role != Role.SUM or plain_sum else Role.OTHER,
        tuple(
            [*inputs, *scalars].index(addend) if (addend := row.affine.get(name)) else -1 for name in inputs
        ),
        out=_direct_out_variant(row.op),
    )
    return trace.apply(primitive, replay, list(inputs.values()), list(scalars.values()))


def _device_tensors(arguments: Mapping[str, Any]) -> list[Tensor]:
    return [each for each in arguments.values() if isinstance(each, Tensor) and not each.on_host]


def require_gain(trace: Trace, tensors: Sequence[Tensor]) -> None:
    """Without kernels, deferring an op pays only if it keeps a hidden layout or folds into a convolution."""
    if not trace.target.compiles and not trace.target.settings.force:
        trace.require_any(
            (each.is_hidden() | each.is_pending() for each in tensors), trace.target.why_no_kernels
        )


def value_of_call(trace: Trace, row: Pointwise, arguments: Mapping[str, Any]) -> Value:
    """A node for one of the program's own calls."""
    in_cpp = trace.target.in_cpp
    is_exact = row.exact and not (in_cpp and row.varies_on_cpu)
    trace.insist(is_exact or not trace.target.settings.exact, trace.target.why_exact)
    operands = dict(arguments)
    for name, each in arguments.items():
        if isinstance(each, Tensor):
            # Few ops take a CPU tensor beside GPU ones, and the probe, on the CPU, cannot tell which.
            allowed = each.wrapped or (name == "other" and bool(row.affine))
            trace.insist(allowed or not each.on_host, Reason.HOST_SCALAR)
            trace.insist(name not in _CONDITIONS or each.dtype == torch.bool, Reason.DTYPE)
            operands[name] = trace.host_value(each) if each.on_host else trace.value(each)
    other = row.special(trace, operands) if row.special else None
    value = _build(trace, POINTWISE[other] if other else row, operands, checked=True)
    trace.insist(not in_cpp or value.dtype not in row.stock_on_cpu, Reason.CPU_ROUNDING)
    if not trace.target.on_gpu or row.op is aten.where.self:
        # These kernels first make a dense copy of an operand of another dtype, whose strides then count.
        tensors = _device_tensors(arguments)
        mixed = len({tensor.dtype for tensor in tensors} | ({value.dtype} - {torch.bool})) > 1
        trace.require(
            *(tensor.is_dense() for tensor in tensors if mixed and tensor.rank > 1),
            reason=Reason.MIXED_STRIDES,
        )
    if not trace.target.on_gpu and value.dtype in HALVES:
        # The CPU's half-precision kernels read a one-element operand in its own precision.
        wider = [
            tensor for tensor in _device_tensors(arguments) if tensor.dtype not in (value.dtype, torch.bool)
        ]
        trace.require(*(tensor.numel > 1 for tensor in wider), reason=Reason.WIDE_ELEMENT)
    return value


def write(trace: Trace, destination: Tensor, sources: Sequence[Tensor], make: Callable[[], Value]) -> None:
    """Gives `destination` the value that `make` builds from `sources`, and returns it."""
    others = [source for source in sources if source is not destination]
    trace.insist(not destination.on_host, Reason.HOST_SCALAR)
    if others:
        trace.require(destination.receives(others), reason=Reason.SHAPES)
        trace.require(*(destination.is_separate_from(other) for other in others), reason=Reason.OVERLAP)
    if not destination.is_rebindable():
        trace.require_kernels(exact=True)
        gains = [other.is_pending() | other.is_hidden() for other in others]
        # It may begin a chain of updates, as in an optimizer. A GPU's `out=` op cannot be queued, and would
        # wait for its inputs.
        if len(others) < len(sources) or (trace.target.on_gpu and trace.op._schema.arguments[-1].is_out):
            gains.append(destination.can_defer_write() & (destination.numel <= MAX_UPDATED_ELEMENTS))
        trace.insist(bool(gains), Reason.IN_PLACE)
        trace.require_any(gains, Reason.IN_PLACE)
        trace.require(destination.is_dense(), reason=Reason.STRIDED_WRITE)
    trace.assign(destination, lambda: cast(trace, make(), destination.dtype))
    trace.give_back(destination)


def functional(row: Pointwise, trace: Trace, /, **arguments: Any) -> None:
    tensors = _device_tensors(arguments)
    trace.insist(bool(tensors), Reason.HOST_SCALAR)
    first, *rest = tensors
    require_gain(trace, tensors)
    if rest:
        trace.require(first.broadcasts_with(rest), reason=Reason.SHAPES)
    names = row.order or [name for name, each in arguments.items() if isinstance(each, Tensor)]
    like = [each if isinstance(each := arguments[name], Tensor) else None for name in names]
    trace.give(value_of_call(trace, row, arguments), row.strides, *like)


def _in_place(row: Pointwise, trace: Trace, /, **arguments: Any) -> None:
    probe(trace, trace.op, arguments)
    # Some GPU kernels, such as the maximum's, narrow their operands to an integer destination's dtype first.
    if not (dtype := arguments["self"].dtype).is_floating_point:
        trace.insist(probe(trace, row.op, arguments).dtype in (dtype, torch.bool), Reason.DTYPE)
    write(trace, arguments["self"], _device_tensors(arguments), lambda: value_of_call(trace, row, arguments))


def _out(row: Pointwise, trace: Trace, /, out: Tensor, **arguments: Any) -> None:
    tensors = _device_tensors(arguments)
    # Any other `out` is resized.
    whole = [tensor for tensor in tensors if tensor.rank == out.rank]
    trace.insist(bool(whole), Reason.RESIZES)
    trace.insist(probe(trace, row.op, arguments).dtype == out.dtype, Reason.DTYPE)
    probe(trace, trace.op, {**arguments, "out": out})
    trace.require_any((tensor.numel == out.numel for tensor in whole), Reason.RESIZES)
    write(trace, out, tensors, lambda: value_of_call(trace, row, arguments))


def pointwise(ops: table.Op | Sequence[table.Op], formula: Formula, **fields: Any) -> None:
    """Declares a pointwise op, along with its in-place and `out=` forms."""
    for op in ops if isinstance(ops, Sequence) else [ops]:
        row = POINTWISE[op] = Pointwise(op, formula, **fields)
        for variant, lowering in (
            (op, functional),
            (in_place_variant(op), _in_place),
            (out_variant(op), _out),
        ):
            if variant is not None:
                table.add_row(variant, "pointwise", functools.partial(lowering, row))
