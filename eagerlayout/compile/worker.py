"""The compile worker: a process that turns kernel source into cubins, with no GPU and no torch.

It is run by path, as `worker.py REQUEST_FD REPLY_FD SYS_PATH...`, and imports nothing from this package.
The parent imports it for the framing, so Triton is imported only inside functions.

A message is a JSON object and a byte string. A request is `{"capability": ...}` with a `KernelSource` as
JSON. Its reply is the other fields of a `Binary` with the cubin, or `{"error": ...}`.
"""

from __future__ import annotations

import functools
import json
import linecache
import os
import re
import select
import shutil
import signal
import struct
import sys
import tempfile
import threading
import traceback
import types
from pathlib import Path
from typing import Any, NoReturn

OPTIONS = {
    # Eager rounds between ops; where ATen contracts within one, the generator writes `tl.fma`.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "sanitize_overflow": False,
}

# Below the training loop and its data loaders, but not starved by them.
NICENESS = 10

RT_PATH = Path(__file__).parents[1] / "codegen" / "triton" / "rt.py"

_LENGTHS = struct.Struct("<II")


def write_message(descriptor: int, fields: dict[str, Any], payload: bytes = b"") -> None:
    header = json.dumps(fields).encode()
    unsent = memoryview(_LENGTHS.pack(len(header), len(payload)) + header + payload)
    while unsent:
        unsent = unsent[os.write(descriptor, unsent) :]


def read_message(descriptor: int) -> tuple[dict[str, Any], bytes]:
    """Raises `EOFError` once the other end has closed."""
    header_bytes, payload_bytes = _LENGTHS.unpack(_read_exactly(descriptor, _LENGTHS.size))
    body = _read_exactly(descriptor, header_bytes + payload_bytes)
    return json.loads(body[:header_bytes]), body[header_bytes:]


def _read_exactly(descriptor: int, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        chunk = os.read(descriptor, count - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return bytes(data)


@functools.cache
def _kernel_globals() -> dict[str, Any]:
    import triton
    from triton.language.extra.cuda import libdevice

    rt = types.ModuleType("rt")
    exec(compile(RT_PATH.read_bytes(), RT_PATH, "exec", dont_inherit=True), vars(rt))
    return {"__name__": "kernel", "triton": triton, "tl": triton.language, "libdevice": libdevice, "rt": rt}


def compile_kernel(source: dict[str, Any], capability: int) -> Any:
    """Triton's `CompiledKernel` for the fields of a `KernelSource`."""
    import triton
    from triton.backends.compiler import GPUTarget

    # `triton.jit` reads a function's text back through `linecache`.
    filename, text = "<kernel>", source["text"]
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope = dict(_kernel_globals())
    exec(compile(text, filename, "exec", dont_inherit=True), scope)
    function = scope[source["name"]]

    signature = {parameter["name"]: parameter["type"] for parameter in source["parameters"]}
    if list(signature) != function.arg_names:
        raise ValueError(f"the function takes {function.arg_names}, but its parameters are {list(signature)}")
    attributes = {
        (position,): [["tt.divisibility", parameter["divisibility"]]]
        for position, parameter in enumerate(source["parameters"])
        if parameter["divisibility"] > 1
    }
    return triton.compile(
        triton.compiler.ASTSource(function, signature, attrs=attributes),
        target=GPUTarget("cuda", capability, 32),
        options={**OPTIONS, "num_warps": source["num_warps"]},
    )


def _launch_fields(kernel: Any, parameter_count: int) -> dict[str, Any]:
    metadata = kernel.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise ValueError("the kernel needs scratch memory, which the launcher does not provide")
    entry_parameters = re.findall(r"\.entry\s+\w+\s*\(([^)]*)\)", kernel.asm["ptx"])[0]
    return {
        "name": metadata.name,
        "shared_bytes": metadata.shared,
        "num_warps": metadata.num_warps,
        "extra_pointers": entry_parameters.count(".param") - parameter_count,
    }


def _reply(source: dict[str, Any], capability: int, scratch: str) -> tuple[dict[str, Any], bytes]:
    import triton

    # Triton insists on writing every stage to its cache.
    os.makedirs(scratch, mode=0o700, exist_ok=True)
    triton.knobs.cache.dir = folder = tempfile.mkdtemp(dir=scratch)
    try:
        kernel = compile_kernel(source, capability)
        return _launch_fields(kernel, len(source["parameters"])), kernel.asm["cubin"]
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _describe(error: BaseException) -> str:
    """The error and its causes: Triton reports a fault in a device function as a chain of call sites."""
    message = "".join(traceback.format_exception_only(error))
    return message + (_describe(error.__cause__) if error.__cause__ else "")


def _exit(scratch: str) -> NoReturn:
    """Ends this process, and a `ptxas` that it may be waiting for."""
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def _exit_on_hangup(descriptor: int, scratch: str) -> NoReturn:
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    _exit(scratch)


def _serve(requests: int, replies: int, scratch: str) -> NoReturn:
    import triton.runtime.cache

    # The key hashes all of libtriton, half a gigabyte, for a cache that is discarded after each kernel.
    triton.runtime.cache.triton_key = lambda: ""
    triton.knobs.compilation.disable_line_info = True

    while True:
        request, source = read_message(requests)
        try:
            fields, cubin = _reply(json.loads(source), request["capability"], scratch)
        except Exception as error:
            fields, cubin = {"error": _describe(error)}, b""
        write_message(replies, fields, cubin)


def main() -> None:
    requests, replies = int(sys.argv[1]), int(sys.argv[2])
    sys.path[:] = sys.argv[3:]
    for descriptor in (requests, replies):
        # Otherwise `ptxas` would hold the pipes open after this process has died.
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A group, not a session: Linux weighs niceness only among the processes of one session.
    os.setpgid(0, 0)
    os.nice(NICENESS)

    # Named before it is made, so that no signal finds a folder without a handler to remove it.
    scratch = os.path.join(tempfile.gettempdir(), f"eagerlayout-worker-{os.urandom(8).hex()}")
    signal.signal(signal.SIGTERM, lambda *_: _exit(scratch))
    tempfile.tempdir = scratch
    threading.Thread(target=_exit_on_hangup, args=(requests, scratch), daemon=True).start()
    try:
        _serve(requests, replies, scratch)
    except (EOFError, BrokenPipeError):
        _exit(scratch)


if __name__ == "__main__":
    main()
