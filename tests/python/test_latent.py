"""Latent diffusion and Stable Diffusion against diffusers, on small random networks."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from PIL import Image

import memory
import pipelines
from common import bench, generate, psnr, run
from networks import edit_json, pictures, read_checkpoint
from stable import DDIM, PROMPT, saved


def is_close(images, expected):
    return psnr(images, expected).min() >= 60


@pytest.mark.parametrize("name", ["small-1", "small-2"])
def test_text_to_image_is_diffusers(binary, name):
    made = saved(name)
    expected = pipelines.image(
        made, 3, prompt=PROMPT, negative_prompt="fog", num_inference_steps=4, width=48, height=24
    )
    options = ["-m", "model", "-p", PROMPT, "-n", "fog", "-W", 48, "-H", 24, *DDIM, 4]
    images = generate(binary, *options, "-b", 2)
    assert is_close(images[:1], expected) and is_close(generate(binary, *options, "--backend", "ort"), expected)
    assert np.array_equal(generate(binary, *options, "--low-memory"), images[:1])
    options[options.index("f32")] = "half"
    for backend, least in [("cpu", 50), ("ort", 40)]:
        assert psnr(generate(binary, *options, "--backend", backend), expected) >= least
    unguided = pipelines.image(made, 3, prompt=PROMPT, guidance_scale=0, num_inference_steps=4)
    assert is_close(generate(binary, "-m", "model", "-p", PROMPT, "--cfg-scale", 0, *DDIM, 4), unguided)
    assert psnr(generate(binary, "-m", "model", "-p", "other", "--cfg-scale", 0, *DDIM, 4), unguided) < 55


def test_a_prompt_s_keys_and_values_are_computed_once(binary):
    saved("small-1")
    layers = bench(binary, "-m", "model")["layers"]
    keys = [layer for layer in layers if "attn2.to_k" in layer["name"] or "attn2.to_v" in layer["name"]]
    assert len(keys) == 8 and all(layer["milliseconds"] == 0 for layer in keys)
    stock = next(layer["name"] for layer in layers if layer["kind"] == "stock tract")
    assert set(stock.split(", ")) <= {"Concat", "Cos", "Identity", "Mul", "Reshape", "Sin"}


def test_image_to_image_is_diffusers_and_a_mask_keeps_its_pixels(binary):
    made, start = saved("small-1"), pictures("data", 1, 32) / "0.png"
    painter = diffusers.StableDiffusionImg2ImgPipeline(**made.components, requires_safety_checker=False)
    expected = pipelines.image(painter, 3, prompt=PROMPT, image=Image.open(start), strength=0.6, num_inference_steps=10)
    options = ["-m", "model", "-p", PROMPT, "-i", start]
    assert is_close(generate(binary, *options, "--strength", 0.6, *DDIM, 6), expected)
    mask = np.zeros((32, 32), bool)
    mask[5:14, 9:30] = True
    Image.fromarray(mask).save("mask.png")
    run(binary, "generate", *options, "--mask", "mask.png", "--steps", 3, "-o", "out.png")
    changed = (np.asarray(Image.open("out.png")) != np.asarray(Image.open(start))).any(2)
    assert not changed[~mask].any() and changed[mask].mean() > 0.9


def test_the_vq_model_is_diffusers_and_is_not_scaled_as_a_kl_one(binary):
    expected = pipelines.image(saved("small-ldm"), 3, num_inference_steps=4, eta=0.0)
    edit_json(Path("model/vqvae/config.json"), scaling_factor=None)
    for backend in ("cpu", "ort"):
        assert is_close(generate(binary, "-m", "model", "--backend", backend, *DDIM, 4), expected)


def test_the_tiny_autoencoder_takes_the_large_one_s_place(binary, refused):
    made, start = saved("small-1"), pictures("data", 1, 32) / "0.png"
    widths = {f"{side}_block_out_channels": (12, 12, 12) for side in ("encoder", "decoder")}
    made.vae = diffusers.AutoencoderTiny(**widths, num_encoder_blocks=(1, 2, 1), num_decoder_blocks=(2, 1, 1)).eval()
    made.vae.save_pretrained("tiny")
    painter = diffusers.StableDiffusionImg2ImgPipeline(**made.components, requires_safety_checker=False)
    expected = pipelines.image(painter, 3, prompt=PROMPT, image=Image.open(start), strength=0.1, num_inference_steps=20)
    options = ["-m", "model", "--vae", "tiny", "-p", PROMPT, "-i", start, "--strength", 0.1]
    assert psnr(generate(binary, *options, *DDIM, 2), expected) >= 100
    diffusers.AutoencoderTiny().save_pretrained("eighth")
    refused(["generate", "-m", "model", "--vae", "eighth", "-p", ""], ["--vae", "1/8"])


def test_a_large_image_is_decoded_exactly_in_bounded_memory(binary):

    made = pipelines.pipeline("small-ldm")
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 6, "up_block_types": ("UpDecoderBlock2D",) * 6}
    made.vqvae = diffusers.VQModel(block_out_channels=(32,) * 6, norm_num_groups=4, **blocks)
    made.save_pretrained("model")
    command = [binary, "generate", "-m", "model", "--steps", 1, "-W", 1280, "-H", 1280, "-o"]
    whole, bounded = memory.measure(*command, "whole.npy"), memory.measure(*command, "bounded.npy", "--low-memory")
    assert Path("whole.npy").read_bytes() == Path("bounded.npy").read_bytes()
    assert bounded.private_mb < 150 and whole.private_mb > 400


@pytest.mark.parametrize("name", ["small-1", "small-2"])
@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json"])
def test_token_ids_are_transformers(binary, name, form):
    """With one unguided step the image follows from the ids, and any other id would change it."""
    made = pipelines.pipeline(name)
    for block in made.unet.modules():
        if hasattr(block, "attn2"):
            block.attn2.to_v.weight.data *= 30
    made.save_pretrained("model")
    if form == "vocab.json":
        pipelines.save_vocabulary(made.tokenizer, Path("model/tokenizer"))
    options = ["-m", "model", "--cfg-scale", 1, "--sampler", "ddim", "--steps", 1, "--precision", "f32", "-s", 3]
    made.scheduler = diffusers.DDIMScheduler(**pipelines.SD_SCHEDULE, timestep_spacing="trailing")

    def expected(prompt):
        return pipelines.image(made, 3, prompt=prompt, guidance_scale=1, num_inference_steps=1)

    assert psnr(expected("a " * 30 + "b"), expected("a " * 30 + "c")) < 70
    for prompt in [
        "",
        "The CAT's  hat,\t(no. 42)!! Wow!",
        "Café cafe\u0301 ÅNGSTRÖM İ",
        "🐈‍⬛ 猫 ❤️",
        "-x <|endoftext|> y",
        "a " * 75,
    ]:
        assert psnr(generate(binary, *options, "--plain-prompt", "-p", prompt), expected(prompt)) >= 85, prompt


def test_known_models_get_their_settings_and_fp16_files_serve(binary):
    made = pipelines.pipeline("small-2").to(torch.float16)
    made.save_pretrained("SD-Turbo", variant="fp16")
    made.scheduler = diffusers.EulerDiscreteScheduler.from_config(made.scheduler.config, timestep_spacing="trailing")
    expected = pipelines.image(made.to(torch.float32), 3, prompt=PROMPT, guidance_scale=0, num_inference_steps=1)
    run(binary, "export", "SD-Turbo", "-o", "renamed", "--pack")
    assert psnr(generate(binary, "-m", "renamed", "-p", PROMPT, "-s", 3, "--precision", "f32"), expected) >= 50


class Part(torch.nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs):
        return self.function(self.network, *inputs)


@pytest.mark.parametrize(
    ("opset", "timestep", "encoded"),
    [(14, torch.tensor([1]), "latent_sample"), (17, torch.tensor(1.0), "latent_parameters")],
)
def test_a_folder_in_optimum_s_layout_runs_with_our_fusions(binary, opset, timestep, encoded):

    made, start = saved("small-1"), pictures("data", 1, 32) / "0.png"
    shutil.copytree("model", "onnx", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree("onnx/vae", "onnx/vae_encoder")
    Path("onnx/vae").rename("onnx/vae_decoder")
    latent, planes = torch.randn(1, 4, 8, 8), {0: "batch_size", 2: "height", 3: "width"}
    context = torch.randn(1, 77, 20)

    def encode(vae, image):
        distribution = vae.encode(image).latent_dist
        return distribution.sample() if encoded == "latent_sample" else distribution.parameters

    for folder, part, inputs, output in [
        (
            "text_encoder",
            Part(made.text_encoder, lambda net, ids: net(ids)[0]),
            {"input_ids": torch.ones(1, 77).int()},
            "last_hidden_state",
        ),
        (
            "unet",
            Part(made.unet, lambda net, *values: net(*values).sample),
            {"sample": latent, "timestep": timestep, "encoder_hidden_states": context},
            "out_sample",
        ),
        ("vae_decoder", Part(made.vae, lambda vae, z: vae.decode(z).sample), {"latent_sample": latent}, "sample"),
        ("vae_encoder", Part(made.vae, encode), {"sample": torch.randn(1, 3, 32, 32)}, encoded),
    ]:
        axes = {name: planes if value.ndim == 4 else {0: "batch_size"} for name, value in inputs.items() if value.ndim}
        path, names = f"onnx/{folder}/model.onnx", {"input_names": list(inputs), "output_names": [output]}
        torch.onnx.export(
            part.eval(), tuple(inputs.values()), path, **names, dynamic_axes=axes, opset_version=opset, dynamo=False
        )
    onnx.save(
        onnx.load("onnx/unet/model.onnx"),
        "onnx/unet/model.onnx",
        save_as_external_data=True,
        location="model.onnx_data",
    )

    options = ["-p", PROMPT, "-W", 40, *DDIM, 4]
    expected = generate(binary, "-m", "model", *options)
    for backend in ("cpu", "ort"):
        assert is_close(generate(binary, "-m", "onnx", "--backend", backend, *options), expected)
    repainted = [
        generate(binary, "-m", model, "-i", start, "--strength", 0.4, *options) for model in ("onnx", "onnx", "model")
    ]
    assert np.array_equal(*repainted[:2]) and (encoded == "latent_sample" or is_close(*repainted[1:]))
    for network, unfused in [
        ("denoiser", {"MatMul", "Softmax", "Erf"}),
        ("decoder", {"MatMul", "Softmax"}),
        ("text", {"Gemm"}),
    ]:
        layers = bench(binary, "-m", "onnx", "--network", network)["layers"]
        stock = set(next(layer["name"] for layer in layers if layer["kind"] == "stock tract").split(", "))
        assert not stock & ({"Conv", "InstanceNormalization"} | unfused), network
    assert any(layer["kind"] == "lookup" for layer in layers)


def test_an_adapter_is_trained_on_captions_and_diffusers_loads_it(binary, refused):
    made = saved("small-2")
    train = [
        "finetune",
        "-m",
        "model",
        "--data",
        pictures("data", 3, 32),
        "--iterations",
        30,
        "--learning-rate",
        0.01,
        "-o",
    ]
    Path("data/0.txt").write_text("the cat", "utf-8-sig")
    Path("data/1.TXT").write_text("the cat\r\n", "utf-16")
    refused([*train, "out"], ["2.png", "caption", "--prompt"])
    Path("data/2.txt").write_text("a " * 76)
    refused([*train, "out"], ["2.txt", "76 tokens"], code=2)
    Path("data/2.txt").write_text("THE CAT")
    run(binary, *train, "out")
    run(binary, *train, "shared", "-p", "the cat")
    ours, shared = (safetensors.torch.load_file(f"{name}/adapter.safetensors") for name in ("out", "shared"))
    assert all(torch.equal(ours[key], shared[key]) and ".attn" in key for key in ours)
    held_out = np.genfromtxt("out/training/loss.csv", delimiter=",", names=True)["held_out_loss"]
    assert held_out[-1] < held_out[0] and Path("out/training/samples-000030.png").exists()
    before = pipelines.image(made, 3, prompt=PROMPT, num_inference_steps=4)
    made.load_lora_weights("out", weight_name="adapter.safetensors")
    expected = pipelines.image(made, 3, prompt=PROMPT, num_inference_steps=4)
    assert not is_close(before, expected)
    for model in (["out"], ["model", "--lora", "out/adapter.safetensors"]):
        assert is_close(generate(binary, "-m", *model, "-p", PROMPT, *DDIM, 4), expected)


def test_the_gradients_through_a_transformer_are_peft_s(binary):

    made, start = saved("small-1"), pictures("data", 1, 32) / "0.png"
    options = ["--batch-size", 1, "--precision", "f32", "--stop-at", 1, "-p", PROMPT]
    run(binary, "finetune", "-m", "model", "--data", "data", "-o", "out", *options)
    state, generator = read_checkpoint("out"), torch.Generator().manual_seed(0)
    with torch.no_grad():
        pixels = torch.tensor(np.asarray(Image.open(start))).permute(2, 0, 1)[None] / 127.5 - 1
        latent = (made.vae.encode(pixels).latent_dist.mean * made.vae.config.scaling_factor).half().float()
        context = made.encode_prompt(PROMPT, "cpu", 1, False)[0].half().float()
    time, noise = (torch.rand(1, generator=generator) * 1000).long(), torch.randn(latent.shape, generator=generator)
    prediction = made.unet(made.scheduler.add_noise(latent, noise, time), time, context).sample
    torch.nn.functional.mse_loss(prediction, noise).backward()
    assert len(state) == 32
    for name, (values, moment, *_) in state.items():
        # The second factor starts at zero, so its gradient is the weights' times the first.
        gradient = made.unet.get_parameter(name).grad.numpy()
        down = values[: 8 * gradient.shape[1]].reshape(8, -1)
        expected = (gradient @ down.T).flatten()
        assert np.linalg.norm(10 * moment[down.size :] - expected) <= 1e-3 * np.linalg.norm(expected), name


def test_a_latent_model_is_trained_whole_and_both_kinds_are_tuned(binary):
    saved("small-ldm", "ldm")
    run(
        binary,
        "finetune",
        "-m",
        "ldm",
        "--data",
        pictures("data", 2, 40),
        "-o",
        "out",
        "--iterations",
        400,
        "--learning-rate",
        2e-3,
    )
    held_out = np.genfromtxt("out/training/loss.csv", delimiter=",", names=True)["held_out_loss"]
    assert held_out[-1] < 0.9 * held_out[0] and generate(binary, "-m", "out").shape == (1, 3, 32, 32)
    assert "kept as" in run(binary, "tune", "-m", "out", "--steps", 3, "--grids", 4)
    saved("small-1")
    # With little noise, even a random network has smooth trajectories.
    edit_json(Path("model/scheduler/scheduler_config.json"), beta_start=1e-4, beta_end=1e-3)
    assert "kept as" in run(binary, "tune", "-m", "model", "--steps", 3, "--grids", 4, "--cfg-scale", 3)
    options = ["-m", "model", "-p", PROMPT, "-b", 4, "--cfg-scale"]
    accurate = generate(binary, *options, 3, "--sampler", "deis", "--steps", 64)
    fitted, stock = (generate(binary, *options, 3, "--steps", 3, "--sampler", name) for name in ("fitted", "dpm++2m"))
    assert psnr(fitted, accurate).mean() > psnr(stock, accurate).mean()
    with pytest.raises(RuntimeError, match="has no solver"):
        generate(binary, *options, 4, "--steps", 3, "--sampler", "fitted")


def test_what_cannot_be_served_is_refused_by_name(refused, tiny):
    saved("small-1")
    for options, words in [
        ([], ["--prompt"]),
        (["-p", "", "-n", "b" * 100_000], ["--negative-prompt", "shorten"]),
        (["-p", "", "-n", "fog", "--cfg-scale", 1], ["--negative-prompt", "--cfg-scale"]),
        (["-p", "", "--cfg-scale", "nan"], ["--cfg-scale", "NaN"]),
        (["-p", "", "-W", 4097], ["--width", "4096"]),
    ]:
        refused(["generate", "-m", "model", *options], words, code=2)
    for option in ("--prompt", "--negative-prompt", "--cfg-scale"):
        refused(["generate", "-m", tiny, option, "2"], [option, "takes a prompt"], code=2)
    refused(["generate", "-m", "model/unet"], ["whole pipeline"])
    refused(["generate", "-m", "model/unet/diffusion_pytorch_model.safetensors"], ["a U-Net alone", "whole pipeline"])
    edit_json(Path("model/unet/config.json"), addition_embed_type="text_time")
    refused(["generate", "-m", "model"], ["addition_embed_type"])
    for part, family in [("text_encoder_2", "refiner"), ("transformer", "FLUX")]:
        Path("model/model_index.json").write_text(json.dumps({"_class_name": "Other", part: ["a", "b"]}))
        refused(["generate", "-m", "model"], [family, "sd-turbo"])


def test_shards_and_pickles_become_the_bundle_of_one_safetensors_file(binary):
    made = saved("small-1")
    run(binary, "export", "model", "-o", "direct")
    for weights in Path("model").glob("*/*.safetensors"):
        name = "pytorch_model.bin" if weights.stem == "model" else f"{weights.stem}.bin"
        torch.save(safetensors.torch.load_file(weights), weights.with_name(name))
        weights.unlink()
    made.save_pretrained("sharded/model", max_shard_size="50KB")
    made.save_pretrained("variant/model", max_shard_size="50KB", variant="fp16")
    for number, model in enumerate(["model", "sharded/model", "variant/model"]):
        run(binary, "export", model, "-o", number)
        assert Path(f"{number}/fewstep.json").read_text() == Path("direct/fewstep.json").read_text()
