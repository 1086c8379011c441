"""diffusers' networks under the names of Stable Diffusion's original code, as single files have them.

The checks have diffusers' own loader read the result, so a mistake here cannot hide one in fewstep.
"""

import re
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]

RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1"} | {
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
OUTER = [
    (r"time_embedding\.linear_1", "time_embed.0"),
    (r"time_embedding\.linear_2", "time_embed.2"),
    (r"add_embedding\.linear_1", "label_emb.0.0"),
    (r"add_embedding\.linear_2", "label_emb.0.2"),
    ("conv_in", "input_blocks.0.0"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
    ("controlnet_mid_block", "middle_block_out.0"),
    (r"controlnet_down_blocks\.(\d+)", r"zero_convs.\1.0"),
]
OPEN_CLIP = [
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"embeddings\.", ""),
    ("final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    ("layer_norm", "ln_"),
    ("self_attn", "attn"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
]


def unet_key(key: str, network: Any) -> str:
    for pattern, name in OUTER:
        if re.match(pattern, key):
            return re.sub(pattern, name, key, count=1)
    if key.startswith("controlnet_cond_embedding"):
        *_, layer, tensor = key.split(".")
        place = {"conv_in": 0, "conv_out": 14}[layer] if layer.startswith("conv") else 2 * int(layer) + 2
        return f"input_hint_block.{place}.{tensor}"
    path, level, kind, number, layer, *rest = key.replace("mid_block", "mid_block.0").split(".")
    inner = ".".join([RESNET[layer] if kind == "resnets" else layer, *rest])
    member = int(kind == "attentions")
    first = 3 * int(level)
    if path == "mid_block":
        return f"middle_block.{2 * int(number) + member}.{inner}"
    if kind == "downsamplers":
        return f"input_blocks.{first + 3}.0.op.{rest[0]}"
    if kind == "upsamplers":
        return f"output_blocks.{first + 2}.{1 + hasattr(network.up_blocks[int(level)], 'attentions')}.{inner}"
    if path == "down_blocks":
        return f"input_blocks.{first + int(number) + 1}.{member}.{inner}"
    return f"output_blocks.{first + int(number)}.{member}.{inner}"


def unet(network: Any, prefix: str = "model.diffusion_model.") -> Tensors:
    """A U-Net or a ControlNet."""
    return {prefix + unet_key(key, network): tensor for key, tensor in network.state_dict().items()}


def autoencoder(network: Any, prefix: str = "first_stage_model.") -> Tensors:
    last = len(network.config.block_out_channels) - 1
    renames: list[tuple[str, Any]] = [
        (r"down_blocks\.(\d)", r"down.\1"),
        (r"up_blocks\.(\d)", lambda found: f"up.{last - int(found[1])}"),
        (r"(down|up)samplers\.0", r"\1sample"),
        (r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        ("to_", ""),
    ]
    tensors = {}
    for key, tensor in network.state_dict().items():
        for pattern, name in renames:
            key = re.sub(pattern, name, key)
        tensors[prefix + key] = tensor[..., None, None] if tensor.ndim == 2 else tensor
    return tensors


def text_tensors(encoder: Any) -> Tensors:
    return {key.removeprefix("text_model."): tensor for key, tensor in encoder.state_dict().items()}


def clip(encoder: Any, prefix: str) -> Tensors:
    return {f"{prefix}transformer.text_model.{key}": tensor for key, tensor in text_tensors(encoder).items()}


def open_clip(encoder: Any, prefix: str) -> Tensors:
    own = text_tensors(encoder)
    tensors = {}
    for key, tensor in own.items():
        if ".q_proj." in key:
            tensor = torch.cat([own[key.replace("q_proj", f"{part}_proj")] for part in "qkv"])
            key = key.replace("q_proj.", "in_proj_")
        elif key == "text_projection.weight":
            key, tensor = "text_projection", tensor.T.contiguous()
        for pattern, name in OPEN_CLIP:
            key = re.sub(pattern, name, key)
        if not re.search(r"\.[kv]_proj\.", key):
            tensors[f"{prefix}model.{key}"] = tensor
    return tensors


def checkpoint(made: Any, is_version_2: bool = False) -> Tensors:
    if hasattr(made, "text_encoder_2"):
        first = clip(made.text_encoder, "conditioner.embedders.0.")
        text = first | open_clip(made.text_encoder_2, "conditioner.embedders.1.")
    else:
        text = (open_clip if is_version_2 else clip)(made.text_encoder, "cond_stage_model.")
    return unet(made.unet) | autoencoder(made.vae) | text
