"""Threads may ask for a writable pointer while others arm the storage, disarm it, or ask too."""

import ctypes
import threading

import pytest
import torch

import eagerlayout
from eagerlayout.native.toolchain import Compiler
from eagerlayout.runtime import process
from tests.lazy import expect_state, plain
from tests.processes import run, run_python
from tests.support import state_of

uses_copy_on_write = pytest.mark.skipif(torch.__version__ >= "2.13", reason="torch has a write hook")

WRITER = """
#include <c10/core/TensorImpl.h>
#include <c10/util/ParallelGuard.h>

template <class Action>
bool succeeds(c10::TensorImpl* tensor, Action action) try {
  action(*tensor->storage().unsafeGetStorageImpl());
  return true;
} catch (const c10::Error&) {
  return false;
}

extern "C" bool ask_repeatedly(c10::TensorImpl* tensor, const volatile bool* stop) {
  return succeeds(tensor, [&](c10::StorageImpl& storage) {
    while (!*stop) {
      storage.mutable_data();
      asm volatile("" ::: "memory");
    }
  });
}

extern "C" bool ask_in_parallel_region(c10::TensorImpl* tensor) {
  const c10::ParallelGuard guard(true);
  return succeeds(tensor, [](c10::StorageImpl& storage) { storage.mutable_data(); });
}

#if !__has_include(<c10/core/StorageMaterializer.h>)
// What remains of mutable_data() once it has seen that the storage is copy-on-write.
extern "C" bool resume_asking(c10::TensorImpl* tensor) {
  return succeeds(tensor, c10::impl::cow::materialize_cow_storage);
}
#endif
"""


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    """The path of a library that asks for writable pointers, as any extension does."""
    folder = tmp_path_factory.mktemp("writer")
    source, library = folder / "writer.cpp", folder / "writer.so"
    source.write_text(WRITER)
    # Its tables are then read-only once it has loaded, unlike torch's.
    flags = ["-fvisibility=default", "-Wl,-z,relro,-z,now"]
    run(*Compiler.find().build_command(str(source), str(library)), *flags)
    # Loading it would otherwise make every later test in this process write in place at once.
    process.start().extension.trust_libraries_in(str(folder))
    return str(library)


def call(library, name, tensor, *arguments):
    function = getattr(ctypes.CDLL(library), name)
    function.restype = ctypes.c_bool
    return function(ctypes.c_void_p(tensor._cdata), *arguments)


def write_unseen(x):
    with torch._C._DisableTorchDispatch():
        x.neg_()


@uses_copy_on_write
@pytest.mark.parametrize("meanwhile", ["disarmed", "written", "armed again"])
def test_writer_that_was_interrupted_after_torchs_test(forced, writer, meanwhile):
    x = plain("cpu")
    with eagerlayout.enable():
        reader = expect_state(x * 2, "pending")
        assert torch._C._is_cow_tensor(x)
        if meanwhile == "written":
            write_unseen(x)
        else:
            del reader
        if meanwhile == "armed again":
            reader = expect_state(x * 2, "pending")
        assert call(writer, "resume_asking", x)
        assert not torch._C._is_cow_tensor(x)


def test_kernel_whose_storage_was_armed_after_it_began(forced, writer):
    x = plain("cpu")
    want = x * 2
    with eagerlayout.enable():
        reader = expect_state(x * 2, "pending")
        assert call(writer, "ask_in_parallel_region", x)
        write_unseen(x)
    assert torch.equal(reader, want)


@pytest.mark.parametrize("written", [0, 1], ids=["source", "clone"])
def test_lazy_clone_of_an_armed_storage(forced, written):
    x = plain("cpu")
    before = x.clone()
    with eagerlayout.enable():
        reader = expect_state(x * 2, "pending")
        with torch._C._DisableTorchDispatch():
            pair = x, torch._lazy_clone(x)
        write_unseen(pair[written])
    assert torch.equal(reader, before * 2)
    assert torch.equal(pair[written], -before) and torch.equal(pair[1 - written], before)


def race(library):
    x, stop, outcomes = plain("cpu"), ctypes.c_bool(False), []
    want, deferred = x * 2, 0

    def ask():
        outcomes.append(call(library, "ask_repeatedly", x, ctypes.byref(stop)))

    threads = [threading.Thread(target=ask, daemon=True) for _ in range(2)]
    with eagerlayout.enable():
        for thread in threads:
            thread.start()
        for _ in range(20_000):
            reader = x * 2
            deferred += state_of(reader) == "pending"
            del reader
        reader = x * 2
    stop.value = True
    for thread in threads:
        thread.join()
    assert outcomes == [True, True] and torch.equal(reader, want)
    assert deferred > 0


@pytest.mark.parametrize("loaded", ["before", "after"])
def test_writers_race_with_arming_and_with_each_other(writer, loaded):
    """In a process of its own, for the order in which the libraries load, and because a failure may crash."""
    script = f"""
        import ctypes, torch, eagerlayout
        from tests.device.test_write_hook import race

        if {loaded == "before"}:
            ctypes.CDLL({writer!r})
        with eagerlayout.enable():
            race({writer!r})
    """
    run_python(script, EAGERLAYOUT_FORCE=1)
