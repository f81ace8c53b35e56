"""Makes unmodified eager PyTorch faster, with hidden layouts, fused kernels and folded weights."""

from .layout.constraints import register_layout_constraint
from .layout.routing import conv_route
from .runtime import reset_stats, stats, wait_for_kernels
from .scope import disable, enable

__all__ = [
    "conv_route",
    "disable",
    "enable",
    "register_layout_constraint",
    "reset_stats",
    "stats",
    "wait_for_kernels",
]
