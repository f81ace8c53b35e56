"""Tells the C++ interceptor how to treat an op or a call that it has not seen. C++ caches each answer."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..config.settings import Settings
from ..config.targets import Backend
from ..lowering import table
from ..lowering.primitives import Primitives
from ..lowering.reasons import Reason
from ..lowering.trace import Step, Target, Trace, trace_lowerings
from ..ops import classify, layouts, unfused
from ..ops.conv import plan, strategy


@dataclass(frozen=True)
class Decision:
    lowerings: Sequence[Sequence[Step]]
    # The paths that decline, which only tell a report why.
    refusals: Sequence[Sequence[Step]]


class Rules:
    def __init__(
        self,
        primitives: Primitives,
        settings: Settings,
        backends: Mapping[str, Backend],
        is_recomputed: bool = False,
    ) -> None:
        self._primitives = primitives
        self._settings = settings
        self._backends = backends
        self._is_recomputed = is_recomputed

    def _target(self, device: torch.device) -> Target:
        return Target(
            device, self._backends[device.type], self._settings, self._primitives, self._is_recomputed
        )

    def rule(self, name: str, overload: str) -> classify.Rule:
        return classify.classify(name, overload, self._settings)

    def channels_last_limits(self, name: str, overload: str) -> layouts.ChannelsLastLimits:
        op = table.find_op(name, overload)
        return layouts.channels_last_limits(op) if op else layouts.ChannelsLastLimits()

    def decide(self, name: str, overload: str, device: torch.device, arguments: list[object]) -> Decision:
        row = table.ROWS[name, overload]
        try:
            with torch._C.DisableTorchFunction():
                lowerings, refusals = trace_lowerings(row.op, row.lowering, self._target(device), arguments)
        except Exception as error:
            message = f"eagerlayout: {row.op} runs as stock eager, because its rule failed: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            lowerings, refusals = [], [Trace(row.op, self._target(device)).refusal(Reason.FAULT)]
        return Decision(lowerings, refusals)

    def why_unfused(self, name: str, overload: str, device: torch.device) -> str:
        return unfused.reason_for(name, overload, self._target(device))

    def plan_convolution(self, backend: str, dtype: torch.dtype, traits: dict[str, int]) -> plan.ConvPlan:
        conv = strategy.Convolution(backend, dtype, **traits)
        with torch._C.DisableTorchFunction():
            return plan.lower(conv, self._target(torch.device("cuda" if conv.on_gpu else "cpu")))
