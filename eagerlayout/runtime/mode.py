"""The dispatch mode. The C++ interceptor answers for it; only what the interceptor cannot run comes here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..compile import cpp, pool
from ..config import op_names
from ..config.settings import Off, Settings
from ..config.targets import Backend
from .hooks import launch_thread
from .process import Runtime
from .rules import Rules

Checker = Callable[["Mode", Any, Sequence[Any], dict[str, Any]], Any]


class Mode(TorchDispatchMode):
    """There is one for each set of switches, shared by all threads and never freed."""

    supports_higher_order_operators = True
    # While the extension is verifying, it sends ops here for this to run.
    checker: ClassVar[Checker | None] = None

    def __init__(
        self, runtime: Runtime, settings: Settings, interpret: bool, is_recomputed: bool = False
    ) -> None:
        super().__init__()
        self.runtime = runtime
        self.settings = settings
        backends = {device: _backend(device, settings, interpret) for device in ("cpu", "cuda")}
        rules = Rules(runtime.primitives, settings, backends, is_recomputed)
        rounds = not settings.exact and not isinstance(settings, Off)
        exact = Mode(runtime, settings.updated(exact=True), interpret, is_recomputed=True) if rounds else None
        is_threaded = settings.launch_thread and launch_thread.is_possible()
        runtime.extension.add_policy(
            self, rules, settings.force, backends["cpu"], backends["cuda"], is_threaded, exact
        )
        for skipped in settings.skip:
            for name, overload in op_names.overloads(skipped):
                runtime.extension.skip_op(self, name, overload)

    def stands_for(self) -> Mode:
        return self

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    # The base class also sets process-wide flags, which threads that overlap would leave wrong.
    def __enter__(self) -> Mode:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        extension, kwargs = self.runtime.extension, kwargs or {}
        extension.count_python_call()
        alone = torch._C._len_torch_dispatch_stack() == 0
        if alone and any(map(_handles_dispatch, types)):
            # The subclass then runs with this mode on, so its inner tensors pass the interceptor.
            return NotImplemented
        # Some ops, such as prim.device, exist only in TorchScript's registry.
        is_op = isinstance(func, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(func.name())
        if is_op and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.Python):
            extension.register_kernels()
        elif is_op and alone and (checker := Mode.checker) and func is not torch.ops.aten.detach.default:
            return checker(self.stands_for(), func, args, kwargs)
        if func is not torch.ops.aten.detach.default:
            for leaf in _pytree.tree_leaves((args, kwargs)):
                if isinstance(leaf, torch.Tensor):
                    extension.escape(leaf, "the op needs its arguments in memory")
        return func(*args, **kwargs)


class Switch(Mode):
    """Stands for the mode that `choose` gives the running code. If that is None, ops run as stock eager."""

    def __init__(self, runtime: Runtime, choose: Callable[[], Mode | None]) -> None:
        super().__init__(runtime, Off(), interpret=False)
        self._choose = choose
        runtime.extension.make_switch(self, choose)

    def stands_for(self) -> Mode:
        return self._choose() or self


def _backend(device: str, settings: Settings, interpret: bool) -> Backend:
    if not settings.fusion:
        return Backend.NONE
    if pool.available() and (torch.version.cuda is not None if device == "cuda" else interpret):
        return Backend.TRITON
    if device == "cpu" and settings.cpu_kernels and cpp.find():
        return Backend.CPP
    return Backend.ATEN if settings.force else Backend.NONE


def _handles_dispatch(kind: type) -> bool:
    plain = torch._C._disabled_torch_dispatch_impl
    return getattr(kind, "__torch_dispatch__", plain) is not plain
