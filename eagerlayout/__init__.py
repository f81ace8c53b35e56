"""Makes unmodified eager PyTorch faster, with hidden layouts, fused kernels and folded weights."""

from . import hooks as _hooks
from . import settings as _settings
from .layout.constraints import register_layout_constraint
from .layout.routing import conv_route
from .runtime import reset_stats, stats, wait_for_kernels
from .scope import disable, enable
from .tools import log as _log
from .tools.explain import explain
from .tools.verify import VerificationError, verify

__all__ = [
    "VerificationError",
    "conv_route",
    "disable",
    "enable",
    "explain",
    "register_layout_constraint",
    "reset_stats",
    "stats",
    "verify",
    "wait_for_kernels",
]

if _settings.flag("EAGERLAYOUT", True):
    _hooks.watch()
_log.start_if_asked()
