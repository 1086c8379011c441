"""Latent diffusion pipelines of published shapes, and of small ones, with seeded random weights."""

import json
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers

Config = dict[str, Any]

CROSS_DOWN, CROSS_UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"
SD_UNET: Config = {"sample_size": 64, "cross_attention_dim": 768}
SD_VAE: Config = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
SD_TEXT: Config = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
SD_SCHEDULE: Config = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "clip_sample": False,
    "set_alpha_to_one": False,
    "steps_offset": 1,
}
SMALL_UNET: Config = {
    "sample_size": 8,
    "block_out_channels": (24, 40),
    "down_block_types": (CROSS_DOWN, "DownBlock2D"),
    "up_block_types": ("UpBlock2D", CROSS_UP),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": 20,
}
SMALL_VAE: Config = {"block_out_channels": (8, 16, 24), "norm_num_groups": 4}
SMALL_TEXT: Config = {
    "hidden_size": 20,
    "intermediate_size": 36,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 600,
}

# The U-Net, the autoencoder and the text encoder.
SHAPES: dict[str, tuple[Config, Config, Config | None]] = {
    "sd-1.5": (SD_UNET, SD_VAE, SD_TEXT),
    "tiny-sd": (
        SD_UNET
        | {"block_out_channels": (320, 640, 1280), "layers_per_block": 1, "mid_block_type": None}
        | {"down_block_types": (CROSS_DOWN,) * 3, "up_block_types": (CROSS_UP,) * 3},
        SD_VAE,
        SD_TEXT,
    ),
    "sd-turbo": (
        SD_UNET | {"attention_head_dim": (5, 10, 20, 20), "cross_attention_dim": 1024, "use_linear_projection": True},
        SD_VAE,
        {
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_attention_heads": 16,
            "num_hidden_layers": 23,
            "hidden_act": "gelu",
        },
    ),
    "ldm-celebahq-256": (
        {"sample_size": 64, "block_out_channels": (224, 448, 672, 896), "attention_head_dim": 32},
        {"block_out_channels": (128, 256, 512), "layers_per_block": 2, "num_vq_embeddings": 8192},
        None,
    ),
    "small-1": (SMALL_UNET, SMALL_VAE, SMALL_TEXT),
    "small-2": (
        SMALL_UNET
        | {"attention_head_dim": (3, 5), "use_linear_projection": True, "mid_block_type": None}
        | {"down_block_types": (CROSS_DOWN,) * 2, "up_block_types": (CROSS_UP,) * 2},
        SMALL_VAE,
        SMALL_TEXT | {"hidden_act": "gelu"},
    ),
    "small-ldm": (
        {"sample_size": 8, "block_out_channels": (16, 24), "layers_per_block": 1, "norm_num_groups": 4}
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        SMALL_VAE | {"num_vq_embeddings": 50},
        None,
    ),
}
MERGES = ["t h", "th e</w>", "a t</w>", "c at</w>", "o u", "l i", "g h", "li gh", "Ã ©</w>", "! !</w>", "' s</w>"]


def tokenizer(pad_token: str = "<|endoftext|>") -> Any:
    """CLIP's alphabet, with a few merges."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merged = [merge.replace(" ", "") for merge in MERGES]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *merged, "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(
        vocab={token: number for number, token in enumerate(tokens)},
        merges=[tuple(merge.split()) for merge in MERGES],
        pad_token=pad_token,
        model_max_length=77,
    )


@torch.no_grad()
def pipeline(name: str) -> Any:
    torch.manual_seed(0)
    unet, vae, text = SHAPES[name]
    levels = len(vae["block_out_channels"])
    vae = vae | {"down_block_types": ("DownEncoderBlock2D",) * levels, "up_block_types": ("UpDecoderBlock2D",) * levels}
    library: Any = diffusers
    scheduler = library.DDIMScheduler(**SD_SCHEDULE)
    if text is None:
        made = library.LDMPipeline(library.VQModel(**vae, scaling_factor=1.0), library.UNet2DModel(**unet), scheduler)
        made.vqvae.quantize.embedding.weight.normal_(std=10)
    else:
        words = tokenizer("!" if text.get("hidden_act") == "gelu" else "<|endoftext|>")
        ends = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
        encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text | ends))
        networks = library.AutoencoderKL(**vae), encoder, words, library.UNet2DConditionModel(**unet)
        made = library.StableDiffusionPipeline(*networks, scheduler, None, None, requires_safety_checker=False)
    for network in made.components.values():
        for key, parameter in network.eval().named_parameters() if isinstance(network, torch.nn.Module) else []:
            # A norm starts as the identity, which would hide a mistake in its weights.
            if "norm" in key:
                parameter.add_(0.2 * torch.randn_like(parameter))
    made.set_progress_bar_config(disable=True)
    return made


def save_vocabulary(words: Any, folder: Path) -> None:
    """Replaces tokenizer.json by the two files that older checkpoints have."""
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(words.get_vocab()))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]))


def image(made: Any, seed: int, **options: Any) -> Any:
    """diffusers' image as fewstep's .npy holds it, but clipped."""
    result = made(generator=torch.Generator().manual_seed(seed), output_type="np", **options).images
    return 2 * result.transpose(0, 3, 1, 2) - 1
