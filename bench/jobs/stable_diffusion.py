"""The networks of the two Stable Diffusion jobs."""

from typing import Any

import torch

from bench.jobs.common import low_precision

TEXT_TOKENS = 77
LATENT_CHANNELS = 4


def make_unet(device: torch.device, small: bool) -> Any:
    from diffusers import UNet2DConditionModel

    with device:
        return UNet2DConditionModel(
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(32, 64, 64) if small else (192, 384, 768),
            layers_per_block=1 if small else 2,
            attention_head_dim=4 if small else (3, 6, 12),
            cross_attention_dim=32 if small else 768,
        )


def make_frozen_vae(device: torch.device, small: bool) -> Any:
    from diffusers import AutoencoderKL

    with device:
        vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(32, 32, 32, 32) if small else (128, 256, 512, 512),
            layers_per_block=1 if small else 2,
            latent_channels=LATENT_CHANNELS,
        )
    return vae.requires_grad_(False).to(low_precision(device)).eval()
