"""Trains an unmodified torchvision ResNet as stock eager and under eagerlayout, and compares the two."""

import dataclasses
from collections.abc import Callable

import torch
import torchvision

import eagerlayout

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MODEL, BATCH, IMAGE_SIZE, STEPS = ("resnet50", 128, 224, 20) if ON_GPU else ("resnet18", 8, 64, 5)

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


def train(name: str, step: Step) -> None:
    losses = [step() for _ in range(STEPS)]
    print(f"{name}  loss {losses[0].item():.3f} -> {losses[-1].item():.3f}")


def main() -> None:
    where = f"bf16 autocast, on {torch.cuda.get_device_name()}" if ON_GPU else "float32, on the CPU"
    print(f"Training {MODEL}: batch {BATCH}, {where}\n")

    # It times the two in turn, so a busy machine slows both alike.
    eagerlayout.compare(make_step())
    if not ON_GPU:
        print("This small CPU job is mostly convolutions: the larger gains come on a GPU.")

    print(f"\nThe same {STEPS} steps, from the same weights:")
    train("stock eager", make_step())
    step = make_step()
    eagerlayout.reset_stats()
    with eagerlayout.enable():
        train("eagerlayout", step)

    print("\nCounters over those steps:")
    for name, count in dataclasses.asdict(eagerlayout.stats()).items():
        print(f"  {name:<18}{count}")


if __name__ == "__main__":
    main()
