"""The command-line options that the benchmarks share."""

import argparse
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.harness.variants import VARIANTS

MAX_WORKERS = 16
TIMEOUT_S = 150
# torch.compile needs minutes when every core is compiling, and so does a full-sized model on a CPU.
LONG_TIMEOUT_S = 900


def make_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", type=_device, help="cuda or cpu (default: cuda if there is a GPU)")
    parser.add_argument("--small", action="store_true", help="use small sizes, which a CPU runs quickly")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each result here as it arrives")
    parser.add_argument(
        "--workers", type=positive_int, metavar="N", help="processes that prepare at once (default: by cores)"
    )
    parser.add_argument(
        "--timeout",
        type=positive_float,
        metavar="SECONDS",
        help=f"give up on a stuck case (default: {TIMEOUT_S}; {LONG_TIMEOUT_S} for torch.compile or a CPU)",
    )
    return parser


def add_names(
    parser: argparse.ArgumentParser,
    flag: str,
    choices: Collection[str] | None,
    default: Sequence[str] | None,
    help: str = "",
) -> None:
    """Adds an option that takes names, separated by spaces or commas."""

    class Names(argparse.Action):
        def __call__(self, _: Any, namespace: argparse.Namespace, values: Any, __: Any = None) -> None:
            names = list(dict.fromkeys(",".join(values).replace(",", " ").split()))
            for name in names:
                if choices is not None and name not in choices:
                    raise argparse.ArgumentError(self, f"expected one of {', '.join(choices)}, got {name!r}")
            setattr(namespace, self.dest, names)

    parts = [", ".join(choices or ()), help, f"(default: {', '.join(default)})" if default else ""]
    parser.add_argument(
        flag, nargs="+", action=Names, default=default, metavar="NAME", help=" ".join(filter(None, parts))
    )


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    args.device = args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = args.device.type == "cuda"
    if getattr(args, "profile", False) and not on_gpu:
        parser.error("--profile records GPU kernels, and needs --device cuda")
    if args.workers is None:
        # A CPU step uses every core, so there the workers save little more than their imports.
        cores = os.cpu_count() or 1
        args.workers = min(MAX_WORKERS, cores if on_gpu else max(1, cores // 8))
    return args


def timeout_s(args: argparse.Namespace, variant: str = "eager") -> float:
    slow = VARIANTS[variant].compiles_up_front or args.device.type != "cuda"
    return args.timeout or (LONG_TIMEOUT_S if slow else TIMEOUT_S)


def eager_first(variants: Sequence[str]) -> list[str]:
    """Everything is compared with eager, so it runs whether or not it was asked for."""
    return list(dict.fromkeys(["eager", *variants]))


def positive_int(text: str) -> int:
    positive_float(text)
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return float(text)


def _device(text: str) -> torch.device:
    if text not in ("cuda", "cpu"):
        raise argparse.ArgumentTypeError(f"expected cuda or cpu, got {text!r}")
    if text == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("no CUDA device is available")
    return torch.device(text)
