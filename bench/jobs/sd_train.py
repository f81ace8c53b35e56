"""Trains a text-to-image UNet on the latents of a frozen VAE, and keeps an average of its weights."""

import torch
from torch import nn
from torch.nn import functional as F

from bench.harness.variants import Variant
from bench.jobs.common import Step, autocast, low_precision
from bench.jobs.stable_diffusion import TEXT_TOKENS, make_frozen_vae, make_unet


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from diffusers import DDPMScheduler
    from diffusers.training_utils import EMAModel

    unet, vae = make_unet(device, small), make_frozen_vae(device, small)
    scheduler = DDPMScheduler()
    average = EMAModel(unet.parameters())
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-4)
    denoise = variant.adapt(unet)
    vae.encoder = variant.adapt(vae.encoder)

    batch, size = (2, 64) if small else (12, 256)
    images = torch.rand(batch, 3, size, size, device=device) * 2 - 1
    text = torch.randn(batch, TEXT_TOKENS, unet.config.cross_attention_dim, device=device)

    def step() -> torch.Tensor:
        posterior = vae.encode(images.to(low_precision(device))).latent_dist
        latents = posterior.sample() * vae.config.scaling_factor
        noise = torch.randn_like(latents)
        timesteps = torch.randint(scheduler.config.num_train_timesteps, (batch,), device=device)
        with autocast(device):
            prediction = denoise(scheduler.add_noise(latents, noise, timesteps), timesteps, text).sample
        loss = F.mse_loss(prediction.float(), noise.float())
        loss.backward()
        nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
        loss.item()  # Logging waits for the GPU.
        return loss.detach()

    return step
