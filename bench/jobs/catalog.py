"""The jobs by name."""

from dataclasses import dataclass

import torch

from bench.harness.variants import VARIANTS, Variant
from bench.jobs import (
    char_gpt,
    dcgan_train,
    ddp_tuned_resnet,
    embed_sentences,
    fsdp_llama,
    gat_train,
    generate_qwen,
    lora_llama,
    sd_sample,
    sd_train,
    served_in_a_graph,
    unet3d,
)
from bench.jobs.common import Build, Step
from bench.models.step import SEED


@dataclass(frozen=True)
class Job:
    build: Build
    captures_graphs: bool = False  # By itself, under any variant.
    why_no_graphs: str | None = None

    def why_not(self, variant: str, device: torch.device) -> str | None:
        """The reason that the variant does not apply, if there is one."""
        if not VARIANTS[variant].captures_graphs:
            return None
        return self.why_no_graphs if device.type == "cuda" else "CUDA graphs need a GPU"

    def make_step(self, variant: Variant, device: torch.device, small: bool) -> Step:
        torch.manual_seed(SEED)
        step = self.build(variant, device, small)

        def scoped_step() -> torch.Tensor:
            # The result is alive when the scope ends, so a variant that defers work cannot skip any.
            with variant.scope():
                return step()

        return scoped_step


JOBS = {
    "lora_llama": Job(lora_llama.build),
    "generate_qwen": Job(generate_qwen.build),
    "sd_train": Job(sd_train.build),
    "sd_sample": Job(sd_sample.build),
    "gat_train": Job(gat_train.build),
    "unet3d": Job(unet3d.build),
    "ddp_tuned_resnet": Job(ddp_tuned_resnet.build),
    "fsdp_llama": Job(
        fsdp_llama.build, why_no_graphs="FSDP reallocates the parameters, whose addresses a graph fixes"
    ),
    "served_in_a_graph": Job(served_in_a_graph.build, captures_graphs=True),
    # Chosen once the product was built. What they showed is fixed only in general form.
    "dcgan_train": Job(dcgan_train.build),
    "char_gpt": Job(char_gpt.build),
    "embed_sentences": Job(embed_sentences.build),
}
