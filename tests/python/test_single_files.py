"""Single files against diffusers' own loader, and the catalogue."""

import json
import os
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch

import pipelines
import single_file
from common import generate, notes, run
from networks import edit_json
from stable import PROMPT, assert_differs, assert_is_remade, assert_same, ours, photo, saved, theirs

SMALL = ["-W", 16, "-H", 16]
SIZE = {"width": 16, "height": 16}


def save(tensors, name="model.safetensors", **metadata):
    safetensors.torch.save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, name, metadata or None)
    return name


def narrow(name="small-narrow", **changes):
    made = pipelines.pipeline(name, has_whole_vocabulary=True, **changes)
    if name == "small-narrow":
        made.tokenizer = pipelines.tokenizer(is_whole=True)
    return made


def assert_diffusers_reads(name, network, **options):
    network.save_config("config")
    read = type(network).from_single_file(name, config="config", local_files_only=True, **options).state_dict()
    assert all(torch.equal(tensor, read[key]) for key, tensor in network.state_dict().items())


def manifest(binary, model):
    return json.loads(run(binary, "info", "--json", "-m", model))["manifest"]


def test_version_1_is_diffusers_as_safetensors_and_as_a_pickle(binary):
    made = narrow()
    extras = {"alphas_cumprod": torch.ones(1000), "model_ema.decay": torch.tensor(0.999)}
    extras["cond_stage_model.transformer.text_model.embeddings.position_ids"] = torch.arange(77)[None]
    tensors = single_file.checkpoint(made) | extras
    save(tensors)
    for network in (made.unet, made.vae):
        assert_diffusers_reads("model.safetensors", network)
    torch.save(
        {"state_dict": {key.replace("text_model.", ""): value for key, value in tensors.items()}, "epoch": 6},
        "old.CKPT",
    )
    prompt = "An astronaut's café, 42 🐈 — ÅNGSTRÖM!!"
    for model in ("model.safetensors", "old.CKPT"):
        assert_same(ours(binary, *SMALL, model=model, prompt=prompt), theirs(made, prompt=prompt, **SIZE))
    for _ in range(2):
        said = notes(binary, "generate", "-m", "old.CKPT", "-p", "", "--steps", 1, *SMALL)
        assert "assumed to be a base model" in said and "Lightning" in said
    assert_is_remade(binary, "-m", "old.CKPT", "-p", PROMPT, "--steps", 1, *SMALL)
    run(binary, "export", "model.safetensors", "--diffusers", "-o", "unet")
    exported = diffusers.UNet2DConditionModel.from_pretrained("unet").state_dict()
    assert all(torch.equal(tensor, exported[key]) for key, tensor in made.unet.state_dict().items())


def test_sdxl_is_diffusers_with_its_marks_and_without_its_unread_layer(binary, refused):
    made = narrow("small-narrow-xl")
    tensors = single_file.checkpoint(made)
    for network in (made.unet, made.vae):
        assert_diffusers_reads(save(tensors), network)
    expected = theirs(made, **SIZE)
    assert_same(ours(binary, *SMALL, model="model.safetensors"), expected)

    unread = "conditioner.embedders.0.transformer.text_model.encoder.layers.2.mlp.fc1.bias"
    save(tensors | {unread: torch.full((32,), torch.nan)}, "merge.safetensors")
    assert_same(ours(binary, *SMALL, model="merge.safetensors"), expected)
    refused(["generate", "-m", "merge.safetensors", "-p", "", "--clip-skip", 1], ["2 to 3"], code=2)

    save(tensors | {"v_pred": torch.tensor([]), "ztsnr": torch.tensor([])}, "v.safetensors")
    run(binary, "export", "v.safetensors", "-o", "v")
    schedule = manifest(binary, "v")["schedule"]
    assert schedule["prediction_type"] == "v_prediction" and schedule["rescale_betas_zero_snr"]
    save(tensors | {"edm_vpred.sigma_max": torch.tensor(120.0)}, "cos.safetensors")
    refused(["generate", "-m", "cos.safetensors", "-p", ""], ["edm_vpred.sigma_max", "EDM"])


def test_a_pruned_u_net_and_an_inpainting_one_are_recognised(binary):
    cross = {"down_block_types": (pipelines.CROSS_DOWN,) * 2, "up_block_types": (pipelines.CROSS_UP,) * 2}
    made = narrow(**cross, layers_per_block=1, mid_block_type=None)
    assert_same(ours(binary, *SMALL, model=save(single_file.checkpoint(made))), theirs(made, **SIZE))
    made = narrow(in_channels=9)
    made.save_pretrained("folder")
    single = save(single_file.checkpoint(made), "inpainting.safetensors")
    assert_same(ours(binary, *SMALL, model=single), ours(binary, *SMALL, model="folder"), least=190)


@torch.no_grad()
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_version_2_s_prediction_is_probed(binary, prediction):
    made = pipelines.pipeline("small-narrow", has_whole_vocabulary=True, use_linear_projection=True)
    if prediction == "epsilon":
        # The last skip connection takes the input to the output, as a trained network's does on pure noise.
        unet = made.unet
        unet.conv_in.weight[:8] = 0
        unet.conv_out.weight *= 0.1
        for channel in range(8):
            sign = (-1) ** channel
            unet.conv_in.weight[channel, channel // 2, 1, 1] = sign
            unet.up_blocks[-1].resnets[-1].conv_shortcut.weight[channel, 64 + channel] = 50
            unet.conv_out.weight[channel // 2, channel, 1, 1] = sign
    save(single_file.checkpoint(made, is_version_2=True))
    # The file has the layer that Stable Diffusion 2 skips.
    del made.text_encoder.encoder.layers[-1]
    made.scheduler = diffusers.DDIMScheduler.from_config(made.scheduler.config, prediction_type=prediction)
    assert_same(ours(binary, *SMALL, model="model.safetensors"), theirs(made, **SIZE))
    options = ["generate", "-m", "model.safetensors", "-p", "", "--steps", 1, *SMALL]
    assert "from one evaluation" in notes(binary, *options)
    assert "from one evaluation" not in notes(binary, *options, "--prediction", "v")
    assert manifest(binary, "model.safetensors")["sample_shape"][1] == (64 if prediction == "epsilon" else 96)
    run(binary, "export", "model.safetensors", "--prediction", "epsilon", "-o", "stated")
    assert manifest(binary, "stated")["sample_shape"][1] == 64


def test_another_autoencoder_takes_the_place_of_a_missing_or_broken_one(binary, refused):
    made = narrow()
    whole = single_file.checkpoint(made)
    save(single_file.autoencoder(made.vae, ""), "vae.safetensors")
    save({key: tensor for key, tensor in whole.items() if "first_stage" not in key}, "none.safetensors")
    save(whole | {"first_stage_model.post_quant_conv.bias": torch.full((4,), torch.nan)}, "nan.safetensors")
    for model in ("none.safetensors", "nan.safetensors"):
        assert_same(ours(binary, *SMALL, "--vae", "vae.safetensors", model=model), theirs(made, **SIZE))
        refused(["generate", "-m", model, "-p", ""], [model, "--vae"])


def test_control_nets_that_only_look_ordinary_are_refused(refused):
    made = narrow()
    save(single_file.checkpoint(made))
    photo("edges.png")
    tensors = single_file.unet(pipelines.control_net(made), "control_model.")
    for name, extra, word in [
        ("a.safetensors", {"difference": torch.ones(1)}, "difference"),
        ("b.safetensors", {"control_model.control_add_embedding.linear_1.bias": torch.ones(1)}, "union"),
        ("control_v11e_sd15_Shuffle.safetensors", {}, "shuffle ControlNet"),
    ]:
        options = ["--control-net", save(tensors | extra, name), "--control-image", "edges.png"]
        refused(["generate", "-m", "model.safetensors", "-p", "", *options], [name, word])


def test_an_autoencoder_and_a_control_net_come_as_single_files_too(binary):
    made = narrow("small-narrow-xl")
    made.vae = diffusers.AutoencoderKL.from_config(made.vae.config, block_out_channels=[32] * 4, **blocks(4)).eval()
    made.vae_scale_factor = 8
    made.save_pretrained("model")
    before = theirs(made)
    made.vae = diffusers.AutoencoderKL.from_config(made.vae.config).eval()
    assert_differs(theirs(made), before)
    torch.save({"state_dict": single_file.autoencoder(made.vae, "") | {"loss.logvar": torch.ones(())}}, "vae.pt")
    for name in ("vae.pt", save(made.vae.state_dict(), "vae.safetensors")):
        assert_same(ours(binary, "--vae", name), theirs(made))

    # diffusers reads the original names only for Stable Diffusion 1's.
    classic = pipelines.control_net(narrow(), conditioning_embedding_out_channels=(16, 32, 96, 256))
    assert_diffusers_reads(save(single_file.unet(classic, "control_model."), "classic.safetensors"), classic)
    network = pipelines.control_net(made)
    torch.save(single_file.unet(network, "control_model."), "control.pth")
    controlled = diffusers.AutoPipelineForText2Image.from_pipe(made, controlnet=network)
    expected = theirs(controlled, image=photo("edges.png", 64, 64))
    for name in ("control.pth", save(network.state_dict(), "control.safetensors")):
        assert_same(ours(binary, "--vae", "vae.pt", "--control-net", name, "--control-image", "edges.png"), expected)

    made.vae = diffusers.AutoencoderTiny().eval()
    layers = ([*key.split(".", 1), tensor] for key, tensor in made.vae.decoder.layers.state_dict().items())
    torch.save({f"{int(number) + 1}.{rest}": tensor for number, rest, tensor in layers}, "taesd_decoder.pth")
    for name in ("taesd_decoder.pth", save(made.vae.state_dict(), "taesd.safetensors")):
        assert_same(ours(binary, "--vae", name), theirs(made))


def blocks(levels):
    return {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}


def test_a_file_in_the_wrong_place_is_told_where_it_belongs(refused):
    made = narrow()
    whole = single_file.checkpoint(made)
    lora = {f"lora_unet_mid_block_attentions_0_proj_in.lora_{side}.weight": torch.ones(4, 4) for side in ("up", "down")}
    for tensors, words in [
        (lora, ["a LoRA adapter", "--lora"]),
        (single_file.autoencoder(made.vae, ""), ["an autoencoder", "--vae"]),
        (made.unet.state_dict(), ["a U-Net alone"]),
        ({"model.diffusion_model.double_blocks.0.img_attn.qkv.weight": torch.ones(3, 1)}, ["FLUX", "SDXL"]),
        ({"a.weight": torch.ones(1), "b.weight": torch.ones(1)}, ["`a.weight`", "not known"]),
        ({key: tensor for key, tensor in whole.items() if "first_stage" not in key}, ["no autoencoder"]),
        ({key: tensor for key, tensor in whole.items() if "cond_stage" not in key}, ["no text encoder"]),
        ({key: tensor for key, tensor in whole.items() if "output_blocks.1.0" not in key}, ["has no tensor"]),
    ]:
        refused(["generate", "-m", save(tensors), "-p", ""], ["model.safetensors", *words])
    saved("small-1")
    refused(["generate", "-m", "model", "--vae", save(lora), "-p", ""], ["not an autoencoder", "--lora"])
    refused(["generate", "-m", "model", "--embedding", save(whole), "-p", ""], ["checkpoint", "--model"])


def settings(binary, model, *options):
    result = json.loads(run(binary, "generate", "-m", model, "-p", "", "--json", *SMALL, *options))
    return result["steps"], result["sampler"]


def test_a_copy_of_a_known_model_gets_its_settings(binary, refused):
    tensors = single_file.checkpoint(narrow("small-narrow-xl"))
    assert settings(binary, save(tensors, "sdxl_lightning_4step.safetensors")) == (4, "euler")
    titled = save(tensors, "download.safetensors", **{"modelspec.title": "SDXL Turbo"})
    assert settings(binary, titled) == (1, "euler-a") and manifest(binary, titled)["sample_shape"] == [4, 64, 64]

    saved("small-1")
    assert settings(binary, "model") == (20, "dpm++2m")
    edit_json(Path("model/model_index.json"), _name_or_path="IDKiro/sdxs-512-dreamshaper")
    assert settings(binary, "model") == (1, "euler")
    assert "one step at timestep 999" in notes(binary, "generate", "-m", "model", "-p", "", "--steps", 2)
    photo("start.png")
    refused(["generate", "-m", "model", "-p", "", "-i", "start.png"], ["--init-image", "sd-turbo"], code=2)


def test_sdxs_is_known_by_its_shape_and_is_the_model_for_a_prompt(binary, refused, tmp_path, monkeypatch):
    unet, _, text = pipelines.SHAPES["sdxs"]
    shape = unet, pipelines.SMALL_VAE, text | {"num_hidden_layers": 1, "vocab_size": 600}
    monkeypatch.setitem(pipelines.SHAPES, "sdxs", shape)
    repository = tmp_path / "hub/models--IDKiro--sdxs-512-dreamshaper"
    snapshot = repository / "snapshots" / ("0" * 40)
    pipelines.pipeline("sdxs").to(torch.float16).save_pretrained(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    photo("start.png")
    nothing_cached = os.environ | offline | {"HF_HUB_CACHE": str(tmp_path / "none")}
    refused(["generate", "-p", "a", "-i", "start.png"], ["timestep 999", "sd-turbo"], code=2, env=nothing_cached)
    for option in ("--lora", "--init-img"):
        refused(["generate", "-m", "sd-turbo", "-p", "a", option, "./typo"], ["typo"], env=nothing_cached)
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    image = generate(binary, "-p", PROMPT, *SMALL)
    assert "assumed" not in notes(binary, "generate", "-m", "sdxs", "-p", PROMPT, *SMALL)
    snapshot.rename("mine")
    assert "from the shape of its networks" in notes(binary, "generate", "-m", "mine", "-p", PROMPT, *SMALL)
    assert_same(generate(binary, "-m", "mine", "-p", PROMPT, *SMALL), image, least=190)
