"""Trains an unmodified torchvision ResNet as stock eager PyTorch, then inside `eagerlayout.enable()`."""

import dataclasses
import time
from collections.abc import Callable

import torch
import torchvision

import eagerlayout

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MODEL, BATCH, IMAGE_SIZE, TIMED_STEPS = ("resnet50", 128, 224, 20) if ON_GPU else ("resnet18", 8, 64, 5)
WARM_UP_STEPS = 6

Step = Callable[[], torch.Tensor]


def make_step() -> Step:
    """An ordinary training step, from the same weights and batch each time."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(MODEL).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = torch.randn(BATCH, 3, IMAGE_SIZE, IMAGE_SIZE, device=DEVICE)
    labels = torch.randint(1000, (BATCH,), device=DEVICE)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def train(name: str, step: Step) -> float:
    """Returns the seconds that a warm step takes."""
    losses = []
    for _ in range(WARM_UP_STEPS):
        losses.append(step())
        # Kernels compile in the background. Training need not wait for them, but a stopwatch should.
        eagerlayout.wait_for_kernels()
    eagerlayout.reset_stats()

    synchronize()
    start = time.perf_counter()
    losses += [step() for _ in range(TIMED_STEPS)]
    synchronize()
    seconds = (time.perf_counter() - start) / TIMED_STEPS

    print(
        f"{name:<12} {seconds * 1e3:7.1f} ms a step, loss {losses[0].item():.3f} -> {losses[-1].item():.3f}"
    )
    return seconds


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def main() -> None:
    where = f"bf16 autocast, on {torch.cuda.get_device_name()}" if ON_GPU else "float32, on the CPU"
    print(f"Training {MODEL} for {WARM_UP_STEPS + TIMED_STEPS} steps: batch {BATCH}, {where}\n")

    eager_seconds = train("stock eager", make_step())

    step = make_step()
    with eagerlayout.enable():
        seconds = train("eagerlayout", step)

    print(f"\nSpeed-up: {eager_seconds / seconds:.2f}x")
    if not ON_GPU:
        print("This small CPU job only shows that it works: the gains in training come on a GPU.")
    print(f"\nCounters over the last {TIMED_STEPS} steps:")
    for name, count in dataclasses.asdict(eagerlayout.stats()).items():
        print(f"  {name:<18}{count}")


if __name__ == "__main__":
    main()
