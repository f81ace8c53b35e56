"""What is written both in csrc/ and in Python must agree. tests/codegen/test_arguments.py covers launches."""

import ast
import dataclasses
import importlib
import inspect
import re

import pytest
import torch

from eagerlayout.codegen.triton import conv_depthwise, loops, multi_tensor, row_sums, tuning
from eagerlayout.compile.cpp import HEADERS
from eagerlayout.config import targets
from eagerlayout.config.limits import Limits
from eagerlayout.ir import convolution, program
from eagerlayout.lowering import primitives, strides, trace
from eagerlayout.native import interface
from eagerlayout.ops import classify, copies, layouts
from eagerlayout.ops.conv import plan, strategy
from eagerlayout.runtime.process import Stats
from tests.cpp_sources import CSRC, cpp, cpp_constant, cpp_enum, cpp_list, find_all, find_one
from tests.processes import REPOSITORY

PACKAGE = REPOSITORY / "eagerlayout"

ENUMS = {
    targets.Backend: ("base/target.h", "Backend"),
    program.Kind: ("device/kernel.h", "KernelKind"),
    program.Opcode: ("fusion/kernel_graph.h", "Op"),
    program.Pairing: ("fusion/kernel_graph.h", "Pairing"),
    program.Stride: ("fusion/loop_nest.cpp", "Stride"),
    classify.Kind: ("ops/rule.h", "Kind"),
    layouts.Constraint: ("ops/rule.h", "Constraint"),
    classify.Queues: ("ops/rule.h", "Queues"),
    classify.Waits: ("ops/rule.h", "Waits"),
    classify.Decomposition: ("ops/rule.h", "Decomposition"),
    strides.Strides: ("ops/visible_strides.h", "VisibleRule"),
    primitives.Source: ("ir/primitive.h", "Source"),
    primitives.Role: ("ir/primitive.h", "Role"),
    convolution.Result: ("ops/conv/triton_conv.h", "Result"),
    convolution.Operand: ("ops/conv/triton_epilogue.cpp", "OperandKind"),
}
CONSTANTS = [
    ("device/kernel.h", "kVectorBytes", program.VECTOR_BYTES),
    ("device/grid.cpp", "kGroupSize", row_sums.GROUP_SIZE),
    ("ops/conv/triton_conv.cpp", "kStripRows", conv_depthwise.STRIP_ROWS),
    ("eval/multi_tensor.cpp", "kMaxRows", multi_tensor.MAX_ROWS),
    ("fusion/kernel_graph.h", "kMaxSelectedPieces", copies.MAX_SELECTED_PIECES),
    ("ir/node.h", "kMaxRank", trace.MAX_RANK),
]


def fields_of(dataclass):
    return [field.name for field in dataclasses.fields(dataclass)]


def methods_of(protocol):
    return {name for name in vars(protocol) if not name.startswith("_")}


@pytest.mark.parametrize("mirror", ENUMS, ids=["/".join(place) for place in ENUMS.values()])
def test_enum(mirror):
    assert [(name, each.value) for name, each in mirror.__members__.items()] == cpp_enum(*ENUMS[mirror])


def test_every_integer_enum_is_compared():
    defined = set()
    for path in PACKAGE.rglob("*.py"):
        for name in re.findall(r"^class (\w+)\((?:enum\.)?Int(?:Enum|Flag)\)", path.read_text(), flags=re.M):
            module = ".".join(path.relative_to(REPOSITORY).with_suffix("").parts)
            defined.add(getattr(importlib.import_module(module), name))
    assert defined == set(ENUMS)


def test_dtypes_have_the_numbers_of_c10():
    for number, dtype in program.DTYPES.items():
        assert torch.ops.prim.dtype(torch.empty(0, dtype=dtype)) == number


@pytest.mark.parametrize(("path", "name", "mirror"), CONSTANTS)
def test_constant(path, name, mirror):
    assert mirror == cpp_constant(path, name)


def test_workspace_holds_what_python_lets_a_kernel_split():
    counters, room = (cpp_constant("device/lane.h", name) for name in ("kCounters", "kPartialBytes"))
    results = max(targets.GPU.split_rows_below, targets.GPU.split_columns_below)
    assert results <= counters
    # One chunk's partial results, of eight bytes each.
    assert loops.MAX_PARTIALS * results * 8 <= room
    # Two chunks' float32 sums.
    assert room >= 2 * tuning.MAX_SPLIT_WEIGHTS * 4


def test_words_before_the_arguments_in_a_row_of_a_batch():
    words = find_one(r"rows_\.words\.append\(\{(.*?)\}\)", cpp("eval/multi_tensor.cpp"))
    assert len(words.split(",")) == multi_tensor._FIRST_ARGUMENT


def test_limits():
    assert sorted(cpp_list("base/limits.h", "EAGERLAYOUT_LIMITS")) == sorted(fields_of(Limits))


def test_tiling():
    assert cpp_list("base/target.h", "EAGERLAYOUT_TILING") == fields_of(targets.Tiling)


def test_what_a_cpu_kernel_may_ask_of_the_runtime():
    ours = find_one(r"struct KernelRuntime \{(.*?)\};", cpp("device/cpu_kernel.cpp"))
    theirs = find_one(r"struct Runtime \{(.*?)\};", cpp(HEADERS / "loops.h"))
    names = [find_all(r"(?:\(\*|64(?:_t)? )(\w+)(?:;|\)\()", members) for members in (ours, theirs)]
    assert names[0] == names[1] == ["threads", "run_tasks", "task", "allocate"]


def test_counters():
    counted_in_python = ["kernels_compiled"]
    counters = cpp_list("base/report.h", "EAGERLAYOUT_COUNTERS")
    assert sorted(counters + counted_in_python) == sorted(fields_of(Stats))


def test_lowering_steps():
    """Collects the names that lowering/ passes to the functions that record a step."""
    emitted = set()
    for path in (PACKAGE / "lowering").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(func=ast.Attribute(attr="compute" | "_binary" | "_fact" | "_node" | "_act")):
                    names = node.args[0]
                case ast.Call(func=ast.Name(id="Step")):
                    names = node.args[0]
                case ast.Call(func=ast.Name(id="symbol")):
                    names = node.args[1]
                case ast.Assign(targets=[ast.Name(id="step")]):
                    names = node.value
                case _:
                    continue
            emitted |= {each.value for each in ast.walk(names) if isinstance(each, ast.Constant)}
    assert emitted == set(cpp_list("ops/lowering_vm.h", "EAGERLAYOUT_STEPS"))


def test_convolution_traits():
    traits = find_all(r'\{"(\w+)",', find_one(r"Trait traits\[\] = (.*?);", cpp("ops/conv/strategy.cpp")))
    assert sorted(["backend", "dtype", *traits]) == sorted(fields_of(strategy.Convolution))


def test_convolution_plan():
    read = find_all(r'\.(\w+) = (?:flag|answer\.attr)\("(\w+)"\)', cpp("ops/conv/strategy.cpp"))
    assert sorted(read) == sorted((name, name) for name in fields_of(plan.ConvPlan))


def test_functions_of_the_extension():
    bound = find_all(r'\bmodule\.def\(\s*"(\w+)"', cpp("module.cpp"))
    assert sorted([*bound, "Kernel"]) == sorted(methods_of(interface.Extension))


def test_members_of_a_kernel_slot():
    bound = find_all(r'(?<!module)\.def\w*\(\s*"(\w+)"', cpp("module.cpp"))
    assert set(bound) == {*methods_of(interface.KernelSlot), *interface.KernelSlot.__annotations__}


def test_fields_of_a_kernel():
    read = find_all(r'\.(\w+) = (?:integer\(|fields\[)"(\w+)"', cpp("module.cpp"))
    _, *declared = inspect.signature(interface.Extension.Kernel).parameters
    assert sorted(read) == sorted((name, name) for name in declared)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("make_primitive", r"\* make_primitive\((.*?)\) \{"),
        ("add_policy", r'"add_policy",\s*\[\]\((.*?)\) \{'),
    ],
)
def test_order_of_long_parameter_lists(name, pattern):
    parameters = re.sub(r"<.*>", "", find_one(pattern, cpp("module.cpp")))
    _, *declared = inspect.signature(getattr(interface.Extension, name)).parameters
    assert find_all(r"(\w+)(?:,|$)", parameters) == declared


def test_methods_of_the_host():
    code = "".join(cpp(path) for path in CSRC.rglob("*") if path.suffix in (".cpp", ".h"))
    assert set(find_all(r'host\(\)\.attr\("(\w+)"\)', code)) == methods_of(interface.Host)
