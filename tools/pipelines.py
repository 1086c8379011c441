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
XL_UNET: Config = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", CROSS_DOWN, CROSS_DOWN),
    "up_block_types": (CROSS_UP, CROSS_UP, "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SMALL_XL_UNET: Config = XL_UNET | {
    "sample_size": 8,
    "block_out_channels": (16, 24, 32),
    "transformer_layers_per_block": (1, 1, 2),
    "attention_head_dim": (1, 2, 4),
    "norm_num_groups": 4,
    "cross_attention_dim": 44,
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 60,
}
SDXS_UNET: Config = {"layers_per_block": 1, "mid_block_type": None, "block_out_channels": (320, 640, 1280)} | {
    "down_block_types": ("DownBlock2D", CROSS_DOWN, CROSS_DOWN),
    "up_block_types": (CROSS_UP, CROSS_UP, "UpBlock2D"),
}
# A single file does not say how many heads and groups a network has, so these have the published sizes of both.
NARROW_UNET: Config = {
    "sample_size": 8,
    "block_out_channels": (64, 64),
    "down_block_types": (CROSS_DOWN, "DownBlock2D"),
    "up_block_types": ("UpBlock2D", CROSS_UP),
    "attention_head_dim": 1,
    "cross_attention_dim": 64,
}
NARROW_VAE: Config = {"block_out_channels": (32, 64)}
NARROW_TEXT: Config = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 1} | {
    "num_hidden_layers": 3,
    "hidden_act": "gelu",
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
    "sdxs": (SD_UNET | SDXS_UNET, {}, SD_TEXT),
    "sdxl": (XL_UNET, SD_VAE | {"scaling_factor": 0.13025}, SD_TEXT),
    "small-xl": (SMALL_XL_UNET, SMALL_VAE, SMALL_TEXT | {"num_hidden_layers": 3}),
    "small-narrow": (NARROW_UNET, NARROW_VAE, NARROW_TEXT),
    "small-narrow-xl": (
        XL_UNET
        | {"sample_size": 8, "block_out_channels": (64, 64, 128), "transformer_layers_per_block": (1, 1, 2)}
        | {"attention_head_dim": (1, 1, 2), "cross_attention_dim": 128, "projection_class_embeddings_input_dim": 1600},
        NARROW_VAE | {"scaling_factor": 0.13025},
        NARROW_TEXT,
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
SECOND_TEXT: dict[str, Config] = {
    "sdxl": {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 32}
    | {"hidden_act": "gelu", "projection_dim": 1280},
    "small-xl": SMALL_TEXT | {"hidden_size": 24, "num_hidden_layers": 4, "hidden_act": "gelu", "projection_dim": 12},
    "small-narrow-xl": NARROW_TEXT | {"projection_dim": 64},
}
MERGES = ["t h", "th e</w>", "a t</w>", "c at</w>", "o u", "l i", "g h", "li gh", "Ã ©</w>", "! !</w>", "' s</w>"]


def tokenizer(pad_token: str = "<|endoftext|>", is_whole: bool = False) -> Any:
    """CLIP's alphabet, with a few merges or with all of OpenAI's."""
    merges = (Path(__file__).parent.parent / "models/clip/merges.txt").read_text().splitlines() if is_whole else MERGES
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merged = [merge.replace(" ", "") for merge in merges]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *merged, "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(
        vocab={token: number for number, token in enumerate(tokens)},
        merges=[tuple(merge.split()) for merge in merges],
        pad_token=pad_token,
        model_max_length=77,
    )


def text_encoder(kind: Any, config: Config, words: Any) -> Any:
    return kind(transformers.CLIPTextConfig(**config, bos_token_id=words.bos_token_id, eos_token_id=words.eos_token_id))


@torch.no_grad()
def pipeline(name: str, has_whole_vocabulary: bool = False, **unet_changes: Any) -> Any:
    torch.manual_seed(0)
    unet, vae, text = SHAPES[name]
    unet = unet | unet_changes
    library: Any = diffusers
    levels = len(vae.get("block_out_channels", ()))
    vae = vae | {"down_block_types": ("DownEncoderBlock2D",) * levels, "up_block_types": ("UpDecoderBlock2D",) * levels}
    scheduler = library.DDIMScheduler(**SD_SCHEDULE)
    if text is None:
        made = library.LDMPipeline(library.VQModel(**vae, scaling_factor=1.0), library.UNet2DModel(**unet), scheduler)
        made.vqvae.quantize.embedding.weight.normal_(std=10)
    else:
        is_open_clip = text.get("hidden_act") == "gelu" and name not in SECOND_TEXT
        words = tokenizer("!" if is_open_clip else "<|endoftext|>", has_whole_vocabulary)
        encoder = text_encoder(transformers.CLIPTextModel, text, words)
        autoencoder = library.AutoencoderKL(**vae) if levels else library.AutoencoderTiny()
        denoiser = library.UNet2DConditionModel(**unet)
        if name in SECOND_TEXT:
            second_words = tokenizer("!", has_whole_vocabulary)
            second = text_encoder(transformers.CLIPTextModelWithProjection, SECOND_TEXT[name], second_words)
            made = library.StableDiffusionXLPipeline(
                autoencoder, encoder, second, words, second_words, denoiser, scheduler
            )
        else:
            networks = autoencoder, encoder, words, denoiser
            made = library.StableDiffusionPipeline(*networks, scheduler, None, None, requires_safety_checker=False)
    for network in made.components.values():
        for key, parameter in network.eval().named_parameters() if isinstance(network, torch.nn.Module) else []:
            # A norm starts as the identity, which would hide a mistake in its weights.
            if "norm" in key:
                parameter.add_(0.2 * torch.randn_like(parameter))
    made.set_progress_bar_config(disable=True)
    return made


@torch.no_grad()
def control_net(made: Any, **changes: Any) -> Any:
    """One for the pipeline's U-Net. The layers that start at zero are given weights, so that it has an effect."""
    torch.manual_seed(1)
    library: Any = diffusers
    widths = (16, 32, 96, 256)[: made.vae_scale_factor.bit_length()]
    like = library.ControlNetModel.from_unet(
        made.unet, load_weights_from_unet=False, conditioning_embedding_out_channels=widths
    )
    network = library.ControlNetModel.from_config(like.config, **changes)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d) and not module.weight.any():
            module.reset_parameters()
    network.controlnet_cond_embedding.conv_out.weight *= 30
    return network.eval()


def save_vocabulary(words: Any, folder: Path) -> None:
    """Replaces tokenizer.json by the two files that older checkpoints have."""
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(words.get_vocab()))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]))


def image(made: Any, seed: int, **options: Any) -> Any:
    """diffusers' image as fewstep's .npy holds it, but clipped."""
    result = made(generator=torch.Generator().manual_seed(seed), output_type="np", **options).images
    return 2 * result.transpose(0, 3, 1, 2) - 1
