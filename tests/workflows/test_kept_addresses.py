"""Native code reads a plain tensor through an address that it took unseen, just after a write in place."""

import pytest

from tests.processes import run_python

PROGRAM = """
import ctypes, torch, torchvision, eagerlayout
from eagerlayout.config import cores
from eagerlayout.runtime import process
from tests.raw_memory import native_address, read_floats

cores.for_this_rank = lambda: 2
process.start().extension.test_launch_thread(True, 50_000)
device = "{device}"

def queued_writes(x, other):
    for _ in range(2):
        eagerlayout.reset_stats()
        with eagerlayout.enable():
            x.addmm_(other, other)
    return eagerlayout.stats().queued

x, ones = torch.zeros(8, 8, device=device), torch.ones(8, 8, device=device)
assert queued_writes(x, ones) == 1
{take_address}
assert queued_writes(x, ones) == 0

writes = [
    lambda: x.addmm_(ones, ones),
    lambda: x.add_(ones @ ones * 2),
    lambda: x.mul_(2),
    lambda: torch._foreach_add_([x], [ones * 2]),
]
for write in 3 * writes:
    with eagerlayout.enable():
        before = x.clone()
        write()
        seen = read_floats(address, 64, device)
    assert torch.equal(seen, x.flatten()) and not torch.equal(x, before)
"""

BY_LINKING = """
library = ctypes.PyDLL("{library}")
library.address_for_reading.restype = ctypes.c_void_p
address = library.address_for_reading(ctypes.c_void_p(x._cdata))
"""
BY_DLPACK = """
assert type(type(x).__dlpack_c_exchange_api__).__name__ == "PyCapsule"
address = native_address(x)
"""


@pytest.mark.parametrize("take_address", [BY_LINKING, BY_DLPACK], ids=["linking", "dlpack"])
def test_no_write_is_late_once_native_code_may_have_an_address(device, library, take_address):
    program = PROGRAM.format(device=device, take_address=take_address.format(library=library))
    run_python(program, EAGERLAYOUT_FORCE=1)
