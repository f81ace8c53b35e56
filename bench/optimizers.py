"""Times the default AdamW step, with clipping, against `fused=True` in stock eager."""

import statistics
import sys
from collections.abc import Callable, Sequence

import torch
from torch import nn

from bench.harness import cli, profiling
from bench.harness.output import Results, number, table
from bench.harness.timing import latency_ms
from bench.harness.trial import Record
from bench.harness.variants import VARIANTS
from bench.jobs.stable_diffusion import make_unet
from bench.models.workloads import gpt2

MODELS: dict[str, Callable[[torch.device, bool], nn.Module]] = {
    "gpt2": lambda device, small: gpt2(1, small).model.to(device),
    "sd_train": make_unet,
}
# By name: the variant, and whether the optimizer is fused.
STEPS = {"eager": ("eager", False), "fused": ("eager", True), "eagerlayout": ("eagerlayout", False)}
ROUNDS = 9


def _make_step(parameters: list[nn.Parameter], name: str, device: torch.device) -> Callable[[], None]:
    variant_name, is_fused = STEPS[name]
    variant, optimizer = VARIANTS[variant_name](), torch.optim.AdamW(parameters, fused=is_fused or None)

    def step() -> None:
        with variant.scope():
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()

    variant.warm_up(step, device)
    return step


def measure(model: str, device: torch.device, small: bool) -> list[Record]:
    parameters = list(MODELS[model](device, small).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    steps = {name: _make_step(parameters, name, device) for name in STEPS}
    rounds = [{name: latency_ms(step, device) for name, step in steps.items()} for _ in range(ROUNDS)]
    records = []
    for name, step in steps.items():
        host_ms, step_ms = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        kernels = profiling.summarize(profiling.record_kernels(step)) if device.type == "cuda" else {}
        records.append({"model": model, "step": name, "host_ms": host_ms, "step_ms": step_ms, **kernels})
    return records


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.optimizers", __doc__)
    cli.add_names(parser, "--models", MODELS, list(MODELS))
    args = cli.parse(parser, argv)
    results = Results(args)
    for model in args.models:
        results.extend(measure(model, args.device, args.small))
    fields = ("kernel_ms", "host_ms", "step_ms")
    rows = [
        [f"{r['model']} {r['step']}", *(number(r.get(field)) for field in fields)] for r in results.records
    ]
    return results.finish([table("One clipped AdamW step.", ["", "GPU ms", "host ms", "step ms"], rows)])


if __name__ == "__main__":
    sys.exit(main())
