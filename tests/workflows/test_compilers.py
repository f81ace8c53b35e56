"""Torch's own compilers, tracers and higher-order ops, used inside the block."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import eagerlayout
from tests.lazy import hidden, pending, same_as_eager
from tests.networks import classifier, conv, conv_and_norm, images
from tests.processes import run_python
from tests.support import CLOSE, assert_same, check

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def gate(x):
    return x * (x + 1).relu()


def test_compile_still_compiles_once_and_whole(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(gate, backend=backend, fullgraph=True)
    with eagerlayout.enable():
        for make in (hidden, pending, hidden):
            x = make(device)
            assert_same(compiled(x), gate(x))
    assert len(graphs) == 1


def test_compiled_layers_train_between_eager_ones(device):
    def program():
        first, model = conv(device), classifier(device)
        torch.compile(model, backend="aot_eager")(first(images(device)) * 2).square().sum().backward()
        return [p.grad for p in (*first.parameters(), *model.parameters())], model.state_dict()

    check(program, expect="hidden_convs", tolerance=CLOSE, repeats=1)


def test_compiled_function_may_hold_a_block(device):
    layer, x = conv(device), images(device)

    @torch.compile(backend="eager")
    def step(x):
        with eagerlayout.enable():
            return gate(layer(x))

    for _ in range(2):
        assert_same(step(x), gate(layer(x)), **CLOSE)
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        pytest.param("cpu", "default", marks=pytest.mark.slow),
        pytest.param("cuda", "default", marks=pytest.mark.gpu),
        pytest.param("cuda", "reduce-overhead", marks=pytest.mark.gpu),
    ],
)
def test_inductors_kernels_read_and_write_lazy_tensors(device, mode):
    # Its own process, since Triton's library cannot be compiled once it has been imported for interpreting.
    script = f"""
        import torch
        from tests.lazy import hidden, pending, same_as_eager

        @torch.compile(mode={mode!r}, fullgraph=True)
        def update(source, target):
            target.add_(source)
            return source * target.relu()

        def program():
            results = []
            for make in (hidden, pending, hidden):
                source, target = make({device!r}), make({device!r})
                results += [target * 2, update(source, target).clone(), target + 1]
            return results

        same_as_eager(program)
    """
    run_python(script, EAGERLAYOUT_FORCE=1, TORCHINDUCTOR_COMPILE_THREADS=1)


def ops_of(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def export(model, x, **options):
    exported = torch.export.export(model, (x,), **options)
    return exported.module(), ops_of(exported.graph)


def trace_dispatch(model, x, **options):
    traced = make_fx(model, **options)(x)
    return traced, ops_of(traced.graph)


def trace_symbolically(model, x):
    traced = torch.fx.symbolic_trace(model)
    return traced, traced.code


def trace_to_script(model, x):
    traced = torch.jit.trace(model, x)
    return traced, [node.kind() for node in traced.inlined_graph.nodes()]


TRACERS = {
    "export": export,
    "strict export": lambda model, x: export(model, x, strict=True),
    "make_fx": trace_dispatch,
    "pre-dispatch make_fx": lambda model, x: trace_dispatch(model, x, pre_dispatch=True),
    "symbolic_trace": trace_symbolically,
    "jit.trace": trace_to_script,
    "jit.script": lambda model, x: (torch.jit.script(model), None),
}


@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_tracer_records_eagers_graph(device, tracer):
    if tracer.startswith("jit") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")

    def program():
        traced, ops = TRACERS[tracer](conv_and_norm(device), hidden(device))
        return ops, traced(pending(device))

    check(program, expect="hidden_convs", tolerance=CLOSE, repeats=1)


def test_cond_runs_and_differentiates_the_chosen_branch(device):
    def program():
        x = hidden(device).requires_grad_()
        results = [torch.cond(x.abs().sum() * sign > 0, gate, torch.neg, (x * 2,)) for sign in (1, -1)]
        return results, torch.autograd.grad(sum(results).sum(), x)

    same_as_eager(program)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(device):
    def program():
        query, key, value = (make(device).view(2, 1, 16, 16) / 16 for make in (hidden, pending, hidden))
        slope = pending(device).flatten()[:16] / 8
        causal = create_block_mask(lambda batch, head, q, k: q >= k, None, None, 16, 16, device=device)
        return flex_attention(query, key, value, lambda score, b, h, q, k: score + slope[k], causal) * 2

    check(program, expect="hidden_convs", tolerance=CLOSE, repeats=1)
