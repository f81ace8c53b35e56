"""Blocks that overlap on one thread, in tasks and generators."""

import asyncio
import contextlib
import gc
import inspect
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as modes

import eagerlayout
from tests.idle_mode import IdleMode
from tests.networks import classifier, images, loss_of
from tests.support import CLOSE, EXACT, assert_same, state_of

pytestmark = pytest.mark.usefixtures("forced")

SCOPES = {
    "on": lambda: eagerlayout.enable(exact=False),
    "exact": lambda: eagerlayout.enable(exact=True),
    "off": eagerlayout.disable,
}


def setting():
    """Which of `SCOPES` applies, by what becomes of an exact op and of a convolution."""
    defers = state_of(torch.ones(8) * 2) == "pending"
    hides = state_of(F.conv2d(images(), torch.ones(16, 16, 1, 1, requires_grad=True))) == "hidden"
    return {(True, True): "on", (True, False): "exact", (False, False): "off"}[defers, hides]


async def report():
    return setting()


def holding(scope):
    with scope:
        while True:
            yield setting()


@pytest.mark.parametrize("around", SCOPES)
@pytest.mark.parametrize("names", list(itertools.product([*SCOPES, None], repeat=2)), ids=str)
def test_each_task_keeps_its_own_setting(around, names):
    async def handle(name, steps):
        seen = set()
        with SCOPES[name]() if name else contextlib.nullcontext():
            for _ in range(steps):
                await asyncio.sleep(0)
                seen.add(setting())
        return seen, setting()

    async def serve():
        return await asyncio.gather(*map(handle, names, (2, 4)))

    with SCOPES[around]():
        assert asyncio.run(serve()) == [({name or around}, around) for name in names]
        assert (setting(), len(modes())) == (around, around != "off")
    assert not modes()


def test_tasks_and_callbacks_inherit_a_block_while_it_is_open():
    async def child(gate):
        before = setting()
        await gate.wait()
        return before, setting()

    async def main():
        gate, called = asyncio.Event(), []
        earlier = asyncio.create_task(child(gate))
        with SCOPES["exact"]():
            inside = asyncio.create_task(child(gate))
            asyncio.get_running_loop().call_soon(lambda: called.append(setting()))
            await asyncio.sleep(0)
        with SCOPES["on"]():
            gate.set()
            return await earlier, await inside, called

    assert asyncio.run(main()) == (("off", "off"), ("exact", "off"), ["exact"])


def test_options_come_from_the_tasks_own_enclosing_block():
    shared = eagerlayout.enable()

    async def handle(name, steps):
        with SCOPES[name](), shared:
            for _ in range(steps):
                await asyncio.sleep(0)
            return setting()

    async def serve():
        return await asyncio.gather(handle("exact", 1), handle("on", 3), handle("exact", 2))

    assert asyncio.run(serve()) == ["exact", "on", "exact"]
    assert not modes()


def test_cancelled_task_cleans_up_under_its_own_setting():
    seen = []

    async def handle(name):
        with SCOPES[name]():
            try:
                await asyncio.Event().wait()
            finally:
                seen.append(setting())

    async def serve():
        tasks = [asyncio.create_task(handle(name)) for name in SCOPES]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(serve())
    assert (seen, modes()) == (list(SCOPES), [])


@pytest.mark.parametrize("seed", range(8))
def test_generators_keep_their_settings_in_any_order(seed):
    choices, live = random.Random(seed), []
    scopes = {name: make() for name, make in SCOPES.items()}
    for _ in range(40):
        name, around = choices.choice(list(SCOPES)), choices.choice([*SCOPES, None])
        with scopes[around] if around else contextlib.nullcontext():
            live.append((name, holding(scopes[name])))
            for name, generator in choices.sample(live, min(len(live), 3)):
                assert (next(generator), setting()) == (name, around or "off")
            if choices.random() < 0.7:
                live.pop(choices.randrange(len(live)))[1].close()
    for _, generator in live:
        generator.close()
    assert not modes()


def test_generator_without_a_block_runs_as_whoever_resumes_it():
    plain = (setting() for _ in itertools.count())

    def stage(name, source):
        with SCOPES[name]():
            for item in source:
                yield item, setting()

    first, second, third = stage("on", plain), stage("exact", plain), stage("exact", holding(SCOPES["on"]()))
    for _ in range(2):
        assert [next(first), next(second), next(plain)] == [("on", "on"), ("exact", "exact"), "off"]
        assert next(third) == ("on", "exact")
    del first, second, third
    assert not modes()


def test_async_generator_covers_the_tasks_that_it_makes_but_not_its_consumer():
    async def stream(name):
        with SCOPES[name]():
            for _ in range(2):
                yield setting(), await asyncio.create_task(report())

    async def consume(name):
        return [(*item, setting()) async for item in stream(name)]

    async def serve():
        return await asyncio.gather(consume("on"), consume("exact"))

    assert asyncio.run(serve()) == [[(name, name, "off")] * 2 for name in ("on", "exact")]
    assert not modes()


def test_abandoned_generator_in_a_cycle_ends_its_block():
    def abandoned(cycle):
        with eagerlayout.enable():
            yield setting()

    cycle = []
    cycle.append(abandoned(cycle))
    assert next(cycle[0]) == "on"
    del cycle
    gc.collect()
    assert not modes()


def test_generator_that_ends_on_another_thread_leaves_nothing_optimised():
    generator = holding(SCOPES["on"]())
    assert next(generator) == "on"
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: (generator.close(), modes())).result() == (None, [])
    assert setting() == "off"
    with eagerlayout.enable():
        assert setting() == "on"
    assert not modes()


def test_blocks_of_the_thread_may_end_in_any_order():
    for order in itertools.permutations(range(3)):
        scopes = {
            0: (eagerlayout.enable(), "on"),
            1: (SCOPES["off"](), "off"),
            2: (SCOPES["exact"](), "exact"),
        }
        for scope, _ in scopes.values():
            scope.__enter__()
        for index in order:
            assert setting() == scopes[max(scopes)][1]
            scopes.pop(index)[0].__exit__(None, None, None)
        assert not modes()


def exact_steps():
    with SCOPES["exact"]():
        yield


@contextlib.contextmanager
def delegating():
    yield from exact_steps()


def stacked():
    stack = contextlib.ExitStack()
    tuple(stack.enter_context(scope) for scope in [SCOPES["exact"]()])
    return stack


@pytest.mark.parametrize("manager", [contextlib.contextmanager(exact_steps), delegating, stacked])
def test_context_manager_covers_its_callers_body(manager):
    def steps():
        with SCOPES["on"](), manager():
            yield setting()
            yield setting()

    with manager():
        assert setting() == "exact"
    assert [(inside, setting()) for inside in steps()] == [("exact", "off")] * 2


def test_async_context_manager_covers_only_its_callers_task():
    @contextlib.asynccontextmanager
    async def manager():
        with SCOPES["exact"]():
            yield

    async def handle():
        async with manager():
            await asyncio.sleep(0)
            return setting()

    async def serve():
        return await asyncio.gather(handle(), report())

    assert asyncio.run(serve()) == ["exact", "off"]


@pytest.fixture
def exact_fixture(forced):
    yield from exact_steps()


def test_fixture_covers_the_test(exact_fixture):
    assert (setting(), asyncio.run(report())) == ("exact", "exact")


def test_decorated_async_functions_overlap():
    async def handle(value):
        await asyncio.sleep(0)
        return value, setting()

    decorated = [make()(handle) for make in SCOPES.values()]
    assert all(map(inspect.iscoroutinefunction, decorated))

    async def serve():
        return await asyncio.gather(*(function(7) for function in decorated))

    assert asyncio.run(serve()) == [(7, name) for name in SCOPES]


@pytest.mark.parametrize("closed_by", ["consumer", "loop"])
def test_decorated_async_generator_takes_sends_throws_and_a_close(closed_by, caplog):
    seen = []

    @eagerlayout.enable(exact=True)
    async def stream():
        try:
            try:
                seen.append((yield setting()))
                yield setting()
            except KeyError:
                yield setting()
        finally:
            await asyncio.sleep(0)
            seen.append(setting())

    async def consume(generator):
        seen.extend([await anext(generator), setting()])
        seen.extend([await generator.asend("sent"), await generator.athrow(KeyError())])
        if closed_by == "consumer":
            await generator.aclose()

    assert inspect.isasyncgenfunction(stream)
    generator = stream()
    asyncio.run(consume(generator))
    assert seen == ["exact", "off", "sent", "exact", "exact", "exact"]
    assert not modes() and not caplog.records


def test_decorated_generators_own_block_outranks_the_decorator():
    generator = eagerlayout.enable(holding)(SCOPES["off"]())
    assert [next(generator), next(generator), eagerlayout.enable(setting)()] == ["off", "off", "on"]
    generator.close()


@pytest.fixture
def suspended(forced):
    """A generator whose block, once it has started, puts the switch on the stack."""
    generator = holding(eagerlayout.enable(folding=False))
    yield generator
    generator.close()


@pytest.mark.parametrize("name", SCOPES)
def test_backward_pass_has_its_callers_setting(device, suspended, name):
    def program():
        torch.manual_seed(0)
        model = classifier(device)
        loss = loss_of(model, device)
        # Autograd's threads get this stack, and know nothing of the caller's frames.
        loss.register_hook(lambda _: stacks.append([mode.settings.exact for mode in modes()]))
        loss.register_hook(lambda _: stacks.append(eagerlayout.disable(setting)()))
        eagerlayout.reset_stats()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    def steps():
        with SCOPES[name]():
            yield program(), eagerlayout.stats().hidden_convs > 0, setting()

    stacks = []
    want = program()
    next(suspended)
    ((got, hid, after),) = steps()
    assert (hid, after) == (name == "on", name)
    assert stacks[2:] == [[] if name == "off" else [name == "exact"], "off"]
    assert_same(got, want, **(CLOSE if name == "on" or device == "cuda" else EXACT))


def test_another_mode_keeps_its_place_when_the_switch_comes_and_goes():
    with eagerlayout.enable(), IdleMode() as other:
        generator = holding(SCOPES["exact"]())
        next(generator)
        assert modes()[1] is other
        generator.close()
        assert modes()[1] is other and setting() == "on"
    assert not modes()


def test_choice_is_made_once_for_a_run_of_ops():
    async def handle():
        with eagerlayout.enable():
            for _ in range(2):
                eagerlayout.reset_stats()
                await asyncio.sleep(0)
                assert {setting(), setting()} == {"on"}
            return eagerlayout.stats().python_calls

    assert asyncio.run(handle()) == 1


def test_verify_checks_a_task():
    async def handle():
        with eagerlayout.verify() as result:
            (torch.randn(8) * 2 + 1).tolist()
        return result.checked

    assert asyncio.run(handle()) > 0
