"""Every kernel fits its GPU's shared memory. Compiling needs no GPU, so each card is only described."""

import pickle
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from eagerlayout.codegen.triton import tuning
from eagerlayout.compile import pool
from eagerlayout.compile.service import KernelService
from eagerlayout.config.targets import Backend
from eagerlayout.ir.program import Kind
from tests.compile.heavy_kernels import PROGRAMS
from tests.ops.conv.generated import TRAINING, convolutions_of, whole_numbers
from tests.processes import run, run_python
from tests.support import EXACT, check

pytestmark = [
    pytest.mark.skipif(not pool.available(), reason="needs Triton"),
    pytest.mark.filterwarnings("ignore:eagerlayout. a kernel did not compile"),
]

# By compute capability, the most that one block may ask for.
ROOM = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 120: 101376}
OVERSIZED = "scaled_layer_norm_3072"
QUICK = {(OVERSIZED, 75), (OVERSIZED, 86), (OVERSIZED, 90), *(("transposes", each) for each in ROOM)}


class Cards:
    """A service whose kernel slots are on whichever card a test describes."""

    def __init__(self, keys, primitives):
        self.keys = keys
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(threading.Thread, "start", lambda _: None)
            patch.setattr("atexit.register", lambda _: None)
            self.service = KernelService(SimpleNamespace(Kernel=self._kernel), primitives)

    @staticmethod
    def _kernel(*, cubin, shared_bytes, x_block, r_block, **_):
        return SimpleNamespace(cubin=cubin, shared_bytes=shared_bytes, tile=(x_block, r_block))

    def installed(self, key, capability, room):
        card = SimpleNamespace(
            major=capability // 10, minor=capability % 10, shared_memory_per_block_optin=room
        )
        kernels = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_properties", lambda _: card)
            self.service.compile_now(
                SimpleNamespace(
 key=key, device=torch.device("cuda", 0), backend=Backend.TRITON, install=kernels.append)
            )
        (kernel,) = kernels
        return kernel

    def preferred(self, key, capability):
        source = self.service._generate(key, on_gpu=True).source
        return self.service._compiler.submit(source, capability).result()

    def last(self, program, kind):
        return [key for key in self.keys[program] if key[0] == kind][-1]


def last_step(launch):
    while smaller := tuning.step_down(launch):
        launch = smaller
    return launch


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "plans.pickle"
    run(sys.executable, "-m", "tests.compile.heavy_kernels", path, EAGERLAYOUT_FORCE=1, TRITON_INTERPRET=1)
    cards = Cards(*pickle.loads(path.read_bytes()))
    yield cards
    cards.service._compiler.close()


def test_the_programs_cover_every_kind_of_kernel(cards):
    assert {key[0] for keys in cards.keys.values() for key in keys} == set(Kind)


@pytest.mark.parametrize(
    ("program", "capability"),
    [
        pytest.param(program, capability, marks=[] if (program, capability) in QUICK else pytest.mark.slow)
        for program in PROGRAMS
        for capability in ROOM
    ],
)
def test_every_kernel_fits(cards, program, capability):
    assert cards.keys[program]
    for key in cards.keys[program]:
        kernel = cards.installed(key, capability, ROOM[capability])
        assert kernel is not None and kernel.shared_bytes <= ROOM[capability]
        if capability == 90:
            assert kernel.cubin == cards.preferred(key, capability).code


def test_stages_go_before_tiles(cards):
    key = cards.last(OVERSIZED, Kind.ROWS)
    kernel = cards.installed(key, 86, ROOM[86])
    assert kernel.shared_bytes <= ROOM[86] < cards.preferred(key, 86).shared_bytes
    assert kernel.tile == cards.installed(key, 90, ROOM[90]).tile


def test_a_convolution_steps_down_too(cards):
    key = cards.last("dense_with_epilogue", Kind.CONVOLUTION)
    room = cards.preferred(key, 86).shared_bytes - 1
    assert cards.installed(key, 86, room).shared_bytes <= room


def test_a_kernel_with_one_stage_gets_a_smaller_tile(cards):
    key = cards.last("transposes", Kind.TILED)
    room = cards.preferred(key, 75).shared_bytes // 2
    kernel = cards.installed(key, 75, room)
    assert kernel.shared_bytes <= room and kernel.tile == (32, 64)


def test_a_kernel_that_can_never_fit_warns_and_replays(cards, monkeypatch):
    monkeypatch.setattr(cards.service, "_warned", False)
    with pytest.warns(RuntimeWarning, match="bytes of shared memory, but the GPU has 0"):
        assert cards.installed(cards.last(OVERSIZED, Kind.ROWS), 86, 0) is None


def test_steps_end_at_the_smallest_tile():
    launch, steps = tuning.Launch(64, 128, 4, stages=3, smallest_tile=(32, 32)), []
    assert tuning.step_down(replace(launch, stages=1, smallest_tile=None)) is None
    while launch := tuning.step_down(launch):
        steps.append((launch.stages, launch.x_block, launch.r_block))
    assert steps == [(2, 64, 128), (1, 64, 128), (1, 64, 64), (1, 32, 64), (1, 32, 32)]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_last_step_compiles_and_leaves_room_on_any_card(cards, program):
    for key in cards.keys[program]:
        launch = last_step(cards.service._generate(key, on_gpu=True).launch)
        source = cards.service._generate(key, on_gpu=True, launch=launch).source
        assert cards.service._compiler.submit(source, 86).result().shared_bytes <= min(ROOM.values()) // 2


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_smallest_tiles_compute_the_same(device):
    script = f"from {__name__} import check_smallest_tiles; check_smallest_tiles({device!r}); print('same')"
    result = run_python(script, EAGERLAYOUT_FORCE=1, TRITON_INTERPRET=int(device == "cpu"))
    assert result.stdout == "same\n"


def check_smallest_tiles(device):
    """For a process of its own, in which no kernel slot has a kernel yet."""
    choose, for_convolution = tuning.choose, tuning.for_convolution
    tuning.choose = lambda program: last_step(choose(program))
    tuning.for_convolution = lambda conv: last_step(for_convolution(conv))
    torch.backends.mkldnn.enabled = False
    for channels, groups in ((128, 1), (32, 32)):
        x, grad = (whole_numbers(1, channels, 3, 3, device=device) for _ in range(2))
        weight = whole_numbers(channels, channels // groups, 3, 3, device=device)

        def train(x=x, weight=weight, grad=grad, groups=groups):
            leaves = [each.detach().requires_grad_() for each in (x, weight)]
            y = F.conv2d(*leaves, padding=1, groups=groups)
            return y, *torch.autograd.grad(y, leaves, grad)

        assert convolutions_of(train, repeats=1) == TRAINING
    rows, columns, square = (
        whole_numbers(*shape, device=device, dtype=torch.float32) for shape in ((40, 64), (300, 8), (32, 32))
    )
    for program in (
        lambda: (rows.sum(0), rows.amax(1, keepdim=True) * rows),
        lambda: columns.abs().sum(0),
        lambda: square * square.t(),
    ):
        check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT, repeats=1)
