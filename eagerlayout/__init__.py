"""Makes unmodified eager PyTorch faster, with hidden layouts, fused kernels and folded weights."""

from .config import settings as _settings
from .ops.layouts import register_layout_constraint
from .runtime import hooks as _hooks
from .runtime.process import reset_stats, stats, wait_for_kernels
from .runtime.process_switch import set_enabled
from .runtime.scope import disable, enable, is_enabled
from .tools import log as _log
from .tools.compare import compare
from .tools.conv_route import conv_route
from .tools.explain import explain
from .tools.verify import VerificationError, verify

__version__ = "0.1.0"

__all__ = [
    "VerificationError",
    "compare",
    "conv_route",
    "disable",
    "enable",
    "explain",
    "is_enabled",
    "register_layout_constraint",
    "reset_stats",
    "set_enabled",
    "stats",
    "verify",
    "wait_for_kernels",
]

if _settings.flag("EAGERLAYOUT", True):
    _hooks.watch()
_log.start_if_asked()
