"""Samples images with DPM-Solver++ and classifier-free guidance, and decodes them."""

import torch

from bench.harness.variants import Variant
from bench.jobs.common import Step, low_precision
from bench.jobs.stable_diffusion import LATENT_CHANNELS, TEXT_TOKENS, make_frozen_vae, make_unet

SOLVER_STEPS = 3
GUIDANCE_SCALE = 7.5


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from diffusers import DPMSolverMultistepScheduler

    dtype = low_precision(device)
    unet, vae = make_unet(device, small).to(dtype).eval(), make_frozen_vae(device, small)
    scheduler = DPMSolverMultistepScheduler()
    denoise = variant.adapt(unet)
    vae.decoder = variant.adapt(vae.decoder)

    batch, size = (1, 8) if small else (2, 64)
    text = torch.randn(2 * batch, TEXT_TOKENS, unet.config.cross_attention_dim, device=device, dtype=dtype)
    noise = torch.randn(batch, LATENT_CHANNELS, size, size, device=device, dtype=dtype)

    @torch.no_grad()
    def step() -> torch.Tensor:
        scheduler.set_timesteps(SOLVER_STEPS, device=device)
        latents = noise * scheduler.init_noise_sigma
        for timestep in scheduler.timesteps:
            both = scheduler.scale_model_input(torch.cat([latents, latents]), timestep)
            unconditional, conditional = denoise(both, timestep, text).sample.chunk(2)
            guided = unconditional + GUIDANCE_SCALE * (conditional - unconditional)
            latents = scheduler.step(guided, timestep, latents).prev_sample
        images = vae.decode(latents / vae.config.scaling_factor).sample
        return (images / 2 + 0.5).clamp(0, 1).cpu().permute(0, 2, 3, 1).float()

    return step
