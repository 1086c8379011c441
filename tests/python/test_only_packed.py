"""Bundles that have only their packs. Those are lean whatever the model's size, so this tests lean packs too."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import safetensors.torch
import torch

from common import generate, run
from stable import PROMPT, assert_differs, assert_same, photo, saved, theirs

SAMPLING = ["-p", PROMPT, "--sampler", "ddim", "--spacing", "leading", "--seed", 3, "--steps", 3]
# `int8` scores about 54 dB where only the weights are bytes, and from 35 where the products are too.
LEAST_DB = {"f32": 80, "half": 50, "int8": 30}


def adapt(made, config):
    torch.manual_seed(5)
    adapted = peft.get_peft_model(made.unet, config)
    with torch.no_grad():
        for name, parameter in made.unet.named_parameters():
            if ".default" in name:
                parameter.normal_(std=0.1)
    adapted.save_pretrained("adapter")


@pytest.mark.parametrize("precision", LEAST_DB)
@pytest.mark.parametrize("instructions", [[], ["portable"]], ids=["native", "portable"])
def test_one_pack_serves_every_size_prompt_and_adapter(binary, tmp_path, instructions, precision):
    made = saved("small-1", attention_head_dim=(1, 2))
    run(binary, "export", "model", "-o", "board", "--pack", *instructions, "--only-packed", "--precision", precision)
    shutil.rmtree("model")
    shutil.rmtree(tmp_path / "cache")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in Path("board").rglob("*.*"))
    assert not list(Path("board").glob("*.weights"))
    for width, height in [(32, 32), (16, 12), (100, 76)]:
        image = generate(binary, "-m", "board", *SAMPLING, "-W", width, "-H", height)
        expected = theirs(made, latents=noise(width, height))
        assert_same(image, expected, LEAST_DB[precision])
    photo("start.png")
    generate(binary, "-m", "board", "-p", "a cat BREAK a dog", "--steps", 2, "-i", "start.png")

    plain = theirs(made)
    adapt(made, peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "conv1", "upsamplers.0.conv"]))
    assert_differs(theirs(made), plain)
    assert_same(generate(binary, "-m", "board", *SAMPLING, "--lora", "adapter"), theirs(made), LEAST_DB[precision])
    assert not list(tmp_path.glob("cache/**/*.pack"))


def noise(width, height):
    return torch.randn(1, 4, height // 4, width // 4, generator=torch.Generator().manual_seed(3))


def test_its_defaults_are_those_that_it_was_exported_with(binary, refused):
    made = saved("small-1")
    torch.manual_seed(9)
    type(made.vae).from_config(made.vae.config).save_pretrained("vae")
    adapt(made, peft.LoraConfig(r=4, target_modules=["to_k", "conv2"]))
    settings = ["-W", 42, "-H", 26, "--lora", "adapter:0.7", "--vae", "vae", "--steps", 2, "--sampler", "euler"]
    settings += ["--cfg-scale", 3]
    expected = generate(binary, "-m", "model", "-p", PROMPT, "--precision", "f32", *settings)
    run(binary, "export", "model", "-o", "whole", *settings)
    assert_same(generate(binary, "-m", "whole", "-p", PROMPT, "--precision", "f32"), expected)
    run(binary, "export", "whole", "-o", "board", "--pack", "--only-packed", "--precision", "f32")
    assert_same(generate(binary, "-m", "board", "-p", PROMPT), expected)
    assert "42x26" in run(binary, "info", "-m", "board")
    assert json.loads(run(binary, "generate", "-m", "board", "-p", "", "--steps", 1, "--json"))["steps"] == 1

    refused(["generate", "-m", "board", "-p", "", "--precision", "int8"], ["no weights but its packs", "int8"])
    refused(["export", "board", "-o", "again"], ["no weights but its packs"])
    refused(["export", "model", "-o", "again", "--cfg-scale", 500], ["--cfg-scale"], code=2)
    refused(["export", "model", "-o", "again", "--sampler", "lcm", "--steps", 200], ["200"], code=2)
    refused(["export", "model", "-o", "again", "-W", 0], ["--width"], code=2)


WIDE = {"block_out_channels": (128, 128), "cross_attention_dim": 20}


def test_a_pi_4_s_packs_are_about_as_small_as_their_bits(binary):
    made = saved("small-1", **WIDE)
    fp16 = 2 * sum(tensor.numel() for tensor in made.unet.parameters())
    for precision, most in {"half": 1.1, "int8": 0.65}.items():
        run(binary, "export", "model", "-o", precision, "--pack", "neon", "--only-packed", "--precision", precision)
        assert max(path.stat().st_size for path in Path(precision).rglob("*.pack")) <= most * fp16


@pytest.mark.parametrize(("kind", "bits"), [("Q4_0", 4), ("Q5_1", 5), ("Q8_0", 8)])
def test_a_gguf_file_s_bits_are_kept_and_not_rounded_again(binary, kind, bits):
    made = saved("small-1", **WIDE)
    path = Path("model/unet/diffusion_pytorch_model.safetensors")
    tensors = safetensors.torch.load(path.read_bytes())
    writer = gguf.GGUFWriter(path, "")
    quantised = gguf.GGMLQuantizationType[kind]
    for key, tensor in tensors.items():
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            blocks = gguf.quants.quantize(tensor.numpy(), quantised)
            writer.add_tensor(key, blocks, raw_dtype=quantised)
            tensors[key] = torch.from_numpy(np.array(gguf.dequantize(blocks, quantised)))
        else:
            writer.add_tensor(key, tensor.numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    made.unet.load_state_dict(tensors)

    run(binary, "export", "model", "-o", "board", "--pack", "--only-packed", "--precision", "half")
    assert_same(generate(binary, "-m", "board", *SAMPLING), theirs(made), LEAST_DB["half"])
    layers = json.loads(run(binary, "bench", "-m", "board", "--runs", 1, "--json"))["layers"]
    assert any(layer["kind"].endswith(f"from {bits} bits") for layer in layers)
