"""Trains a DCGAN in float32, with an Adam for each network."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.variants import Variant
from bench.jobs.common import Step

LATENT = 100


def _generator(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([LATENT, *reversed(widths)]):
        stride, padding = (2, 1) if layers else (1, 0)
        widen = nn.ConvTranspose2d(before, after, 4, stride, padding, bias=False)
        layers += [widen, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(widths[0], 3, 4, 2, 1, bias=False), nn.Tanh())


def _critic(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([3, *widths]):
        norm = nn.BatchNorm2d(after) if layers else nn.Identity()
        layers += [nn.Conv2d(before, after, 4, 2, 1, bias=False), norm, nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, bias=False), nn.Sigmoid(), nn.Flatten(0))


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    widths, batch = ([8, 16], 4) if small else ([64, 128, 256, 512], 128)
    networks = _generator(widths).to(device), _critic(widths).to(device)
    for_generator, for_critic = (torch.optim.Adam(each.parameters(), 2e-4, (0.5, 0.999)) for each in networks)
    generate, judge = map(variant.adapt, networks)
    side = 4 << len(widths)
    pictures = torch.randn(batch, 3, side, side).tanh()

    def learn_from(images: Tensor, label: float) -> Tensor:
        verdicts = judge(images)
        loss = F.binary_cross_entropy(verdicts, torch.full_like(verdicts, label))
        loss.backward()
        verdicts.mean().item()  # Logging waits for the GPU.
        return loss.detach()

    def step() -> Tensor:
        for_critic.zero_grad()
        critic_loss = learn_from(pictures.to(device), 1)
        fakes = generate(torch.randn(batch, LATENT, 1, 1, device=device))
        critic_loss = critic_loss + learn_from(fakes.detach(), 0)
        for_critic.step()
        for_generator.zero_grad()
        generator_loss = learn_from(fakes, 1)
        for_generator.step()
        return critic_loss + generator_loss

    return step
