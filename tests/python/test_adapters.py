"""Adapters as PEFT, diffusers, kohya and LyCORIS write them, against what those libraries make of them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import diffusers
import lycoris.kohya
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import pipelines
from common import bench, generate, notes, psnr, run
from networks import decibels, edit_json, pictures, sample, save_pipeline, unet

FIXTURES = Path(__file__).parents[1] / "fixtures"
DDIM = ["--sampler", "ddim", "--spacing", "leading", "--steps", 2, "-s", 3]
OPTIONS = ["-m", "model", "-p", "the cat", *DDIM]
ATTENTION = ["to_q", "to_v", "to_out.0"]
# What an LCM-LoRA adapts.
EVERY_LAYER = [*ATTENTION, "to_k", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2", "time_emb_proj"]
EVERY_LAYER += ["conv1", "conv2", "conv_shortcut", "downsamplers.0.conv", "upsamplers.0.conv"]
SCALES = [
    {},
    {"use_rslora": True},
    {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"attn2.to_v": 3, "to_out.0": 1}},
]
CROSS_KEY = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k"


def lora(targets=ATTENTION, **more):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 10, "target_modules": targets, "init_lora_weights": False} | more)


def image(made):
    return pipelines.image(made, 3, prompt="the cat", num_inference_steps=2)


def ours(binary, *adapters, precision="f32", more=()):
    stack = [word for adapter in adapters for word in ("--lora", adapter)]
    return generate(binary, *OPTIONS, "--precision", precision, *stack, *more)


@pytest.fixture
def made():
    pipeline = pipelines.pipeline("small-1")
    pipeline.save_pretrained("model")
    return pipeline


@pytest.fixture
def check(binary, made):
    """Compares an image under these adapters with that of `made` as it is by then."""
    plain = image(made)

    def compare(*adapters):
        expected = image(made)
        assert psnr(plain, expected) < 60
        assert psnr(ours(binary, *adapters), expected) >= 80

    return compare


def factors(layer, outputs, inputs, rank=4):
    """One layer of a LoRA, under PEFT's names."""
    down = torch.randn(rank, inputs) / inputs**0.5
    return {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": torch.randn(outputs, rank) / 4}


def merge_random_lora(module, name):
    """Changes a module's weights, and returns the LoRA's tensors under this name."""
    tensors = factors(name, len(module.weight), module.weight[0].numel())
    down, up = tensors.values()
    module.weight.data += (up @ down).view_as(module.weight)
    return tensors


@torch.no_grad()
def stir(network, is_adapter_s):
    """Gives an adapter's parameters other values than their first, which mostly change nothing."""
    for name, parameter in network.named_parameters():
        if is_adapter_s(name):
            is_magnitude = "magnitude" in name or "dora_scale" in name
            parameter.copy_(torch.randn_like(parameter) * 0.2 * (parameter if is_magnitude else 1) + parameter)


@pytest.mark.parametrize("scale", SCALES)
def test_an_adapter_has_the_scale_that_peft_saved_beside_it(binary, made, check, scale):
    peft.get_peft_model(made.unet, lora(**scale)).save_pretrained("adapter")
    check("adapter")
    check("adapter/adapter_model.safetensors")
    edit_json(Path("adapter/adapter_config.json"), lora_alpha=4)
    assert psnr(ours(binary, "adapter"), image(made)) < 60


@pytest.mark.parametrize("scale", SCALES)
def test_an_adapter_has_the_scale_that_diffusers_saved_within_it(made, check, scale):
    made.unet.add_adapter(lora(**scale))
    made.unet.save_lora_adapter("adapter")
    check("adapter")


def test_peft_s_adapter_for_the_text_encoder(made, check):
    peft.get_peft_model(made.text_encoder, lora(["q_proj", "v_proj", "fc1"])).save_pretrained("adapter")
    check("adapter")


def test_an_adapter_s_settings_that_are_missing_or_do_not_fit(binary, made, refused):
    peft.get_peft_model(made.unet, lora()).save_pretrained("adapter")
    command = ["generate", *OPTIONS, "--lora", "adapter"]
    config = Path("adapter/adapter_config.json")
    saved = config.read_text()
    for changes in ({"r": 8}, {"lora_alpha": float("nan")}, {"init_lora_weights": "pissa"}, {"peft_type": "OFT"}):
        edit_json(config, **changes)
        refused(command, [*changes, "adapter"])
        config.write_text(saved)
    config.unlink()
    for _ in range(2):
        assert "alpha is assumed" in notes(binary, *command, "-o", "out.npy")


LYCORIS_IN_PEFT = {"r": 3, "alpha": 2, "target_modules": EVERY_LAYER}
PEFT_METHODS = {
    "locon": lambda: lora(EVERY_LAYER, lora_alpha=1),
    "dora": lambda: lora(EVERY_LAYER, lora_alpha=1, use_dora=True),
    "loha": lambda: peft.LoHaConfig(**LYCORIS_IN_PEFT),
    "large loha": lambda: peft.LoHaConfig(**LYCORIS_IN_PEFT | {"r": 9}),
    "tucker loha": lambda: peft.LoHaConfig(**LYCORIS_IN_PEFT, use_effective_conv2d=True),
    "lokr": lambda: peft.LoKrConfig(**LYCORIS_IN_PEFT, rank_pattern={"to_v": 16}),
    "tucker lokr": lambda: peft.LoKrConfig(
        **LYCORIS_IN_PEFT | {"r": 1}, use_effective_conv2d=True, decompose_both=True
    ),
}


@pytest.mark.parametrize("method", PEFT_METHODS)
def test_each_method_of_peft(binary, made, check, method):
    adapted = peft.get_peft_model(made.unet, PEFT_METHODS[method]())
    stir(made.unet, lambda name: ".default" in name)
    adapted.save_pretrained("adapter")
    check("adapter")
    assert psnr(ours(binary, "adapter", precision="auto"), image(made)) >= 45
    assert psnr(ours(binary, "adapter", more=["--backend", "ort"]), image(made)) >= 80


LYCORIS_PRESET = """
enable_conv = true
unet_target_module = ["Transformer2DModel", "ResnetBlock2D", "Downsample2D", "Upsample2D"]
unet_target_name = ["conv_in", "conv_out", "time_embedding.linear_1"]
text_encoder_target_module = ["CLIPAttention", "CLIPMLP"]
"""
LYCORIS_METHODS = [
    {"algo": "locon", "use_tucker": True, "train_norm": True},
    {"algo": "locon", "dora_wd": True},
    {"algo": "locon", "dora_wd": True, "wd_on_output": False},
    {"algo": "loha", "use_tucker": True, "dora_wd": True},
    {"algo": "lokr", "use_tucker": True, "factor": 2},
    {"algo": "lokr", "full_matrix": True, "dora_wd": True},
    {"algo": "full"},
]


@pytest.mark.parametrize("method", LYCORIS_METHODS, ids=str)
def test_each_method_of_lycoris(made, check, method):
    # Its own preset for all layers names the time embedding twice, and then fails.
    Path("preset.toml").write_text(LYCORIS_PRESET)
    options = {"preset": "preset.toml", "conv_dim": 2, "conv_alpha": 1} | method
    network = lycoris.kohya.create_network(1.0, 3, 2, None, made.text_encoder, made.unet, **options)
    network.apply_to(made.text_encoder, made.unet, True, True)
    stir(network, lambda _: True)
    network.save_weights("adapter.safetensors", torch.float32, {})
    assert any(key.startswith("lora_te_") for key in load_file("adapter.safetensors"))
    check("adapter.safetensors")


def test_a_dora_s_strength_goes_from_the_model_s_weights_to_the_adapted_ones(made, check):
    base = {name: tensor.clone() for name, tensor in made.unet.state_dict().items()}
    adapted = peft.get_peft_model(made.unet, PEFT_METHODS["dora"]())
    stir(made.unet, lambda name: ".default" in name)
    adapted.save_pretrained("adapter")
    merged = adapted.merge_and_unload().state_dict()
    made.unet.load_state_dict({name: torch.lerp(base[name], merged[name], 0.7) for name in base})
    check("adapter:0.7")
    check("adapter:0.9", "adapter:-0.2")


def kohya(layer):
    return (
        layer.replace("unet.", "lora_unet_").replace("text_encoder.", "lora_te_").replace(".", "_") + ".lora_{}.weight"
    )


def attention_processor(layer):
    if layer.startswith("text_encoder"):
        return layer.replace("q_proj", "to_q").replace("out_proj", "to_out") + "_lora.{}.weight"
    return layer.replace(".to_", ".processor.to_").replace("to_out.0", "to_out") + "_lora.{}.weight"


def compatible_layer(layer):
    return layer + (".lora_linear_layer" if layer.startswith("text_encoder") else ".lora") + ".{}.weight"


def test_every_spelling_gives_diffusers_image(binary, made, check):
    layers = ["unet." + CROSS_KEY, "unet." + CROSS_KEY.replace("to_k", "to_out.0")]
    layers += [f"text_encoder.text_model.encoder.layers.1.self_attn.{name}_proj" for name in ("q", "out")]
    tensors = {}
    for layer in layers:
        network, path = layer.replace("text_model.", "").split(".", 1)
        tensors |= merge_random_lora(getattr(made, network).get_submodule(path), layer)
    save_file(tensors, "peft.safetensors")
    check("peft.safetensors")

    def spelt(spelling, names=("down", "up")):
        sides = zip("AB", names, strict=True)
        return {
            spelling(layer).format(name): tensors[f"{layer}.lora_{side}.weight"]
            for side, name in sides
            for layer in layers
        }

    whole_alphas = {kohya(layer).split(".")[0] + ".alpha": torch.tensor(4) for layer in layers}
    expected = ours(binary, "peft.safetensors")
    for other in [
        spelt(kohya) | whole_alphas,
        spelt(lambda layer: kohya(layer).replace("lora_te_", "lora_te1_").replace("lora_unet_", "lycoris_")),
        spelt(attention_processor),
        spelt(compatible_layer),
        spelt(lambda layer: layer + ".lora_{}.default.weight", "AB"),
    ]:
        save_file(other, "other.safetensors")
        assert np.array_equal(ours(binary, "other.safetensors"), expected), list(other)
    Path("old").mkdir()
    torch.save(spelt(attention_processor), "old/pytorch_lora_weights.bin")
    assert np.array_equal(ours(binary, "old"), expected)


def test_kohya_s_layers_may_have_the_names_of_a_single_file(made, check):
    tensors = {}
    for original, layer in [
        (
            "input_blocks_1_1_transformer_blocks_0_attn2_to_k",
            "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k",
        ),
        ("input_blocks_3_0_op", "down_blocks.0.downsamplers.0.conv"),
        ("middle_block_2_emb_layers_1", "mid_block.resnets.1.time_emb_proj"),
        ("output_blocks_0_0_in_layers_2", "up_blocks.0.resnets.0.conv1"),
        ("output_blocks_2_1_conv", "up_blocks.0.upsamplers.0.conv"),
        ("time_embed_2", "time_embedding.linear_2"),
    ]:
        tensors |= merge_random_lora(made.unet.get_submodule(layer), f"lora_unet_{original}")
    save_file(tensors, "adapter.safetensors")
    check("adapter.safetensors")


def test_kohya_s_adapter_for_sdxl_gives_the_image_of_diffusers_loader(binary):
    made = pipelines.pipeline("small-xl")
    made.save_pretrained("model")
    plain = image(made)
    layers = {
        "lora_unet_input_blocks_4_1_proj_in": (24, 24),
        "lora_unet_middle_block_1_transformer_blocks_1_attn2_to_v": (32, 44),
        "lora_unet_output_blocks_2_1_transformer_blocks_1_ff_net_0_proj": (256, 32),
        "lora_unet_output_blocks_3_0_emb_layers_1": (24, 64),
    }
    for number, encoder in enumerate([made.text_encoder, made.text_encoder_2], 1):
        width = encoder.config.hidden_size
        for layer in range(encoder.config.num_hidden_layers):
            layers[f"lora_te{number}_text_model_encoder_layers_{layer}_self_attn_out_proj"] = (width, width)
    tensors = {}
    for layer, shape in layers.items():
        down, up = factors(layer, *shape).values()
        tensors |= {
            f"{layer}.lora_down.weight": down,
            f"{layer}.lora_up.weight": up,
            f"{layer}.alpha": torch.tensor(3.0),
        }
    save_file(tensors, "adapter.safetensors")
    made.load_lora_weights(".", weight_name="adapter.safetensors")
    assert psnr(plain, image(made)) < 60
    assert psnr(ours(binary, "adapter.safetensors", more=["--cfg-scale", 5]), image(made)) >= 80


def test_each_of_sdxl_s_networks_has_the_scale_that_diffusers_saved_for_it(binary):
    made = pipelines.pipeline("small-xl")
    made.save_pretrained("model")
    configs = {"unet": lora(), "text_encoder": lora(["q_proj"], r=2), "text_encoder_2": lora(["fc2"], lora_alpha=3)}
    saved = {}
    for name, config in configs.items():
        getattr(made, name).add_adapter(config)
        saved[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(made, name))
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    made.save_lora_weights("adapter", **saved)
    assert psnr(ours(binary, "adapter", more=["--cfg-scale", 5]), image(made)) >= 80


def test_stacked_adapters_at_their_strengths_on_every_back_end(binary, made, check):
    for name, targets in [("first", EVERY_LAYER), ("second", ATTENTION)]:
        made.unet.add_adapter(lora(targets, lora_alpha=3), name)
        made.unet.save_lora_adapter(name, adapter_name=name)
    made.unet.set_adapters(["first", "second"], [0.6, -1.5])
    stack = ["first:0.6", "second:-1.5"]
    check(*stack)
    run(binary, "export", "model", "-o", "bundle")
    for model in ("model", "bundle"):
        for precision, least in [("f32", 80), ("half", 40)]:
            on_ort = ["--backend", "ort", "-m", model, "--precision", precision, "--lora", stack[0], "--lora", stack[1]]
            assert psnr(generate(binary, *OPTIONS[2:], *on_ort), image(made)) >= least
    by_threads = [ours(binary, *stack, precision="auto", more=["-t", threads]) for threads in (1, 2, 3)]
    assert all(np.array_equal(other, by_threads[0]) for other in by_threads)
    assert np.array_equal(ours(binary, "first:0", precision="auto"), ours(binary, precision="auto"))


def test_an_adapter_on_weights_that_are_stored_in_fp16_is_not_rounded_to_that(binary, made):
    made.to(torch.float16).save_pretrained("model")
    made.to(torch.float32)
    peft.get_peft_model(made.unet, lora()).save_pretrained("adapter")
    for backend in ("cpu", "ort"):
        assert psnr(ours(binary, "adapter", more=["--backend", backend]), image(made)) >= 85


def test_an_lcm_lora_runs_with_the_lcm_sampler(binary, made):
    made.unet.add_adapter(lora(EVERY_LAYER, r=64, lora_alpha=8))
    made.unet.save_lora_adapter("lcm")
    made.scheduler = diffusers.LCMScheduler.from_config(made.scheduler.config)
    expected = pipelines.image(made, 3, prompt="the cat", num_inference_steps=4, guidance_scale=1)
    options = ["-m", "model", "-p", "the cat", "-s", 3, "--precision", "f32", "--sampler", "lcm", "--lora", "lcm"]
    assert psnr(generate(binary, *options), expected) >= 80


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"attention_head_dim": None}, [f"mid_block.attentions.0.to_{name}" for name in ("k", "out.0")]),
        ({"time_embedding_type": "learned", "num_train_timesteps": 1000}, ["time_proj"]),
    ],
    ids=["projections that are multiplied", "a table that tract reads"],
)
def test_an_adapter_reaches_weights_that_no_fused_layer_has_as_they_are(binary, changes, layers):
    model = unet(**changes)
    save_pipeline(model, Path("model"), diffusers.DDIMScheduler())
    tensors = {}
    for layer in layers:
        tensors |= merge_random_lora(model.get_submodule(layer), layer)
    save_file(tensors, "adapter.safetensors")
    expected = sample(model, diffusers.DDIMScheduler(), 2, 3)
    options = ["-m", "model", *DDIM, "--precision", "f32"]
    assert decibels(generate(binary, *options), expected) < 60
    assert decibels(generate(binary, *options, "--lora", "adapter.safetensors"), expected) >= 80


def test_an_adapter_that_wakes_a_dead_channel_is_accurate_in_half(binary, made):
    made.unet.get_submodule(CROSS_KEY.replace("to_k", "to_v")).weight.data[:, 3] = 0
    made.save_pretrained("model")
    peft.get_peft_model(made.unet, lora([CROSS_KEY.replace("to_k", "to_v")], lora_alpha=100)).save_pretrained("adapter")
    assert psnr(ours(binary), image(made)) < 45
    assert psnr(ours(binary, "adapter", precision="auto"), image(made)) >= 55


def test_adapters_need_no_disk_and_a_lora_needs_only_the_packs(binary, made, refused, tmp_path):
    peft.get_peft_model(pipelines.pipeline("small-1").unet, lora(EVERY_LAYER)).save_pretrained("lora")
    peft.get_peft_model(made.unet, lora(use_dora=True)).save_pretrained("dora")
    ours(binary, precision="auto")
    before = set(tmp_path.glob("cache/**/*"))
    expected = {adapter: ours(binary, adapter, precision="auto") for adapter in ("lora", "dora")}
    assert set(tmp_path.glob("cache/**/*")) == before

    run(binary, "export", "model", "-o", "bundle", "--pack")
    no_cache = os.environ | {"XDG_CACHE_HOME": "/dev/null"}
    command = ["generate", "-m", "bundle", *OPTIONS[2:], "-o", "out.npy", "--lora"]

    def check_without_cache(adapter):
        result = subprocess.run([binary, *map(str, command), adapter], env=no_cache, check=True, capture_output=True)
        assert b"memory" not in result.stderr and np.array_equal(np.load("out.npy"), expected[adapter])

    check_without_cache("dora")
    Path("bundle/denoiser.weights").unlink()
    check_without_cache("lora")
    refused([*command, "dora"], ["own weights", "denoiser.weights"], env=no_cache)


def test_a_damaged_pack_is_made_again_under_the_same_adapters(binary, made, tmp_path):
    peft.get_peft_model(made.unet, lora(EVERY_LAYER)).save_pretrained("adapter")
    expected = ours(binary, "adapter", precision="auto")
    for pack in tmp_path.glob("cache/fewstep/packed/*.pack"):
        whole = pack.read_bytes()
        pack.write_bytes(whole[:1000] + b"\xff" * 20_000 + whole[21_000:])
    assert np.array_equal(ours(binary, "adapter", precision="auto"), expected)


def test_only_the_layer_just_past_a_text_encoder_s_end_is_passed_over(binary, made, refused):
    def save(number):
        save_file(kept | factors(f"text_encoder.encoder.layers.{number}.mlp.fc1", 36, 20), "longer.safetensors")

    kept = factors(CROSS_KEY, 40, 20)
    save_file(kept, "adapter.safetensors")
    save(2)
    assert np.array_equal(ours(binary, "longer.safetensors"), ours(binary, "adapter.safetensors"))
    save(3)
    refused(["generate", *OPTIONS, "--lora", "longer.safetensors"], ["encoder.layers.3.mlp.fc1", "lacks"])


def test_a_wrong_file_is_named_for_what_it_is(made, refused):
    good = factors(CROSS_KEY, 40, 20)
    down, up = good
    for tensors, words in [
        (factors(CROSS_KEY, 1280, 2048), ["a LoRA adapter for SDXL"]),
        (factors(CROSS_KEY, 1280, 768), ["a LoRA adapter for SD 1"]),
        (factors("lora_te2_text_model_encoder_layers_0_mlp_fc1", 8, 8), ["for SDXL", "lacks"]),
        (factors("lora_unet_double_blocks_0_img_attn_qkv", 8, 8), ["for FLUX"]),
        (factors("transformer.transformer_blocks.0.attn.to_q", 8, 8), ["for SD 3"]),
        ({"model.diffusion_model.out.0.weight": torch.ones(2)}, ["whole checkpoint"]),
        (good | {f"model.diffusion_model.{at}.weight": torch.ones(2) for at in range(9)}, ["whole checkpoint"]),
        ({"emb_params": torch.ones(2, 20)}, ["textual inversion"]),
        ({"<cat-toy>": torch.ones(20)}, ["textual inversion"]),
        (good | {f"{CROSS_KEY}.oft_blocks": torch.ones(2)}, ["oft_blocks", "no part"]),
        (good | {up: good[up] * float("nan")}, [up, "NaN"]),
        (good | {f"{CROSS_KEY}.alpha": torch.ones(2)}, ["alpha", "one number"]),
        (good | {f"{CROSS_KEY}.dora_scale": torch.ones(7)}, ["magnitudes", "[7]"]),
        (good | {f"{CROSS_KEY}.diff_b": torch.ones(40)}, ["bias", "lacks"]),
        (good | {f"{CROSS_KEY}.lokr_w1": torch.ones(2, 2)}, ["more than one method"]),
        (good | {f"unet.{down}": good[down].clone()}, ["two names"]),
        (factors(CROSS_KEY, 40, 20, rank=5000), ["rank 5000"]),
        ({down: torch.ones(0, 20), up: torch.ones(40, 0)}, ["[0, 20]"]),
        ({f"{CROSS_KEY}.lokr_w{side}": torch.ones(1000, 1000) for side in (1, 2)}, ["[1000, 1000]", "[40, 20]"]),
    ]:
        save_file(tensors, "wrong.safetensors")
        refused(["generate", *OPTIONS, "--lora", "wrong.safetensors"], ["--lora wrong.safetensors", *words])
    refused(["generate", *OPTIONS, "--lora", "model"], ["whole checkpoint"])
    refused(["generate", *OPTIONS, "--lora", "model/vae/diffusion_pytorch_model.safetensors"], ["an autoencoder"])
    refused(["generate", *OPTIONS, "--lora", "loras/missing.safetensors"], ["does not exist"])


def test_an_adapter_for_another_architecture_is_refused_even_where_its_shapes_fit(refused):
    made = pipelines.pipeline("small-1")
    made.unet = diffusers.UNet2DConditionModel(**pipelines.SMALL_UNET | {"cross_attention_dim": 768})
    config = made.text_encoder.config
    config.hidden_size = 768
    made.text_encoder = type(made.text_encoder)(config)
    made.save_pretrained("model")
    save_file(factors(CROSS_KEY, 40, 1024), "adapter.safetensors")
    refused(["generate", *OPTIONS, "--lora", "adapter.safetensors"], ["adapter for SD 2", "this model is SD 1"])


@pytest.fixture
def cached_on_hub(tmp_path, monkeypatch):
    """Puts a folder in an empty hub cache, which is then all that there is of the hub."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub-home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def put(folder, name):
        repository = tmp_path / "hub-home/hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)

    return put


def test_an_adapter_by_its_hub_id(made, check, cached_on_hub):
    peft.get_peft_model(made.unet, lora()).save_pretrained("adapter")
    cached_on_hub("adapter", "someone/style")
    check("someone/style")
    check("someone/style/adapter_model.safetensors")


BUNDLE = ["-m", FIXTURES / "bundle-v1"]
ADAPTER = FIXTURES / "adapter-v1.safetensors"
FITTED = ["--sampler", "fitted", "--steps", 3, "--seed", 7, "--precision", "f32"]


def test_a_table_is_for_one_set_of_adapters_and_strengths(binary, refused):
    model = unet(sample_size=8, in_channels=2, out_channels=2)
    save_pipeline(model, Path("model"), diffusers.DDPMScheduler(beta_end=0.002))
    adapted = peft.get_peft_model(model, lora(["conv1", "conv2"], lora_alpha=2))
    adapted.save_pretrained("adapter")
    save_pipeline(adapted.merge_and_unload(), Path("merged"), diffusers.DDPMScheduler(beta_end=0.002))

    def tune(*options):
        quick = ["--steps", 3, "--trajectories", 64, "--grids", 3, "--refine", 3, "--precision", "f32", "--json"]
        return json.loads(run(binary, "tune", *options, *quick))

    tune("-m", "model")
    refused(["generate", "-m", "model", "--lora", "adapter", *FITTED], ["has no solver"], code=2)
    tune("-m", "model", "--lora", "adapter")
    tune("-m", "merged")
    expected = generate(binary, "-m", "merged", *FITTED)
    assert decibels(generate(binary, "-m", "model", "--lora", "adapter", *FITTED), expected) >= 60
    refused(["generate", "-m", "model", "--lora", "adapter:0.5", *FITTED], ["has no solver"], code=2)
    assert bench(binary, "-m", "model", "--lora", "adapter", "--runs", 1)["median_ms"] > 0


def test_a_table_that_0_5_0_tuned_with_an_adapter_is_still_found(binary, refused, tmp_path):
    shutil.copytree(FIXTURES / "tables-0.5.0-adapted", tmp_path / "cache/fewstep/tables")
    expected = np.load(FIXTURES / "tables-0.5.0-adapted-seed-7.npy")
    for options in (FITTED, FITTED[4:]):
        assert psnr(generate(binary, *BUNDLE, "--lora", ADAPTER, *options), expected) >= 80
    for others in ([], ["--lora", f"{ADAPTER}:0.5"]):
        refused(["generate", *BUNDLE, *others, *FITTED], ["has no solver"], code=2)


def test_training_starts_from_the_adapted_weights(binary, refused):
    train = ["finetune", *BUNDLE, "--lora", ADAPTER, "--data", pictures("data", 1), "-o", "out", "--iterations", 1]
    refused([*train, "--lora-rank", 1], ["--lora-rank", "would not hold"], code=2)
    run(binary, *train, "--variance", "npr")
    options = [*DDIM, "--precision", "f32"]
    expected = generate(binary, *BUNDLE, "--lora", ADAPTER, *options)
    assert decibels(generate(binary, "-m", "out", *options), expected) >= 90
