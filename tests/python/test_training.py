"""Training against PyTorch, and what it learns."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from common import generate, run
from networks import SMALL, decibels, pictures, read_checkpoint, sample, save_pipeline, unet
from test_foreign_graphs import CUSTOM, write_onnx

DDIM = ["--sampler", "ddim", "--spacing", "leading", "--steps", 4, "--seed", 3, "--precision", "f32"]
BATCH = 3


class Adaptable(diffusers.UNet2DModel, diffusers.loaders.PeftAdapterMixin):
    pass


def one_picture():
    """A folder whose every draw is the same image, and that image as training stores it."""
    pixels = np.asarray(Image.open(pictures("data", 1) / "0.png"))
    return (torch.tensor(pixels).permute(2, 0, 1) / 255 * 2 - 1).half().float()


def loss_of(model, image, step, prediction="epsilon"):
    """The loss of a step, with the times and the noise that docs/training.md specifies for seed 0."""
    times, noises = [], []
    for index in range(BATCH):
        generator = torch.Generator().manual_seed(step * BATCH + index)
        times.append(int((index + torch.rand(1, generator=generator).item()) / BATCH * 1000))
        noises.append(torch.randn(image.shape, generator=generator))
    scheduler, times, noise = diffusers.DDPMScheduler(), torch.tensor(times), torch.stack(noises)
    images = image.expand_as(noise)
    target = {"epsilon": noise, "sample": images, "v": scheduler.get_velocity(images, noise, times)}[prediction]
    return torch.nn.functional.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, target)


def finetune(binary, model, *options, output="out"):
    run(binary, "finetune", "-m", model, "--data", "data", "-o", output, *options)


def losses(folder="out"):
    return np.genfromtxt(Path(folder) / "training/loss.csv", delimiter=",", names=True)


@pytest.mark.parametrize(
    ("changes", "prediction"),
    [
        ({}, "epsilon"),
        ({"downsample_padding": 0, "attention_head_dim": None, "sample_size": 24}, "v"),
        ({"resnet_time_scale_shift": "scale_shift", "downsample_type": "resnet", "upsample_type": "resnet"}, "sample"),
    ],
)
def test_the_loss_and_every_gradient_are_pytorch_s(binary, changes, prediction):
    model, image = unet(**changes), one_picture()
    save_pipeline(model, "model")
    options = ["--batch-size", BATCH, "--precision", "f32", "--stop-at", 1, "--prediction", prediction]
    finetune(binary, "model", *options, "-W", 16, "-H", 16)
    loss = loss_of(model, image, 0, prediction)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert losses()["loss"][1] == pytest.approx(loss.item(), rel=1e-5)
    state = read_checkpoint("out")
    assert set(state) == {name for name, _ in model.named_parameters()}
    for name, parameter in model.named_parameters():
        # After one step the first moment is a tenth of the gradient. A key's bias has none but rounding noise.
        difference = np.linalg.norm(10 * state[name][1] - parameter.grad.flatten().numpy())
        assert difference <= 1e-4 * parameter.grad.norm().item() + 1e-7, name


def test_twenty_steps_follow_pytorch_s_adamw_and_go_back_to_diffusers(binary, tiny):
    model, image = unet(), one_picture()
    finetune(binary, tiny, "--batch-size", BATCH, "--precision", "f32", "--iterations", 20, "--learning-rate", 1e-3)
    optimiser, expected = torch.optim.AdamW(model.parameters()), []
    start, average = ({name: value.clone() for name, value in model.state_dict().items()} for _ in range(2))
    for step in range(20):
        optimiser.param_groups[0]["lr"] = 1e-3 * min(1, (step + 1) / 2)
        optimiser.zero_grad()
        expected.append(loss_of(model, image, step))
        expected[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        for name, value in model.state_dict().items():
            average[name].lerp_(value, 9 / (step + 10))
    assert losses()["loss"][1:] == pytest.approx([loss.item() for loss in expected], rel=1e-4)

    run(binary, "export", "out", "-o", "back", "--diffusers")
    trained = diffusers.DDPMPipeline.from_pretrained("back").unet
    for name, value in trained.state_dict().items():
        if not name.endswith("to_k.bias"):
            assert (value - average[name]).norm() <= 2e-3 * (average[name] - start[name]).norm(), name
    for backend in ("cpu", "ort"):
        images = generate(binary, "-m", "out", "--backend", backend, *DDIM)
        assert decibels(images, sample(trained, diffusers.DDIMScheduler(), 4, 3)) >= 60


def test_an_adapter_has_peft_s_gradients_and_gives_diffusers_the_same_model(binary, tiny):
    image = one_picture()
    options = ["--batch-size", BATCH, "--precision", "f32", "--lora-rank", 2, "--iterations", 9, "--stop-at"]
    states = []
    for step in (5, 6):
        finetune(binary, tiny, *options, step)
        states.append(read_checkpoint("out"))
    model = Adaptable.from_pretrained(tiny / "unet")
    model.load_lora_adapter("out/adapter.safetensors", prefix="unet", adapter_name="ours")
    expected = sample(model, diffusers.DDIMScheduler(), 4, 3)
    assert decibels(generate(binary, "-m", tiny, *DDIM), expected) < 40
    assert decibels(generate(binary, "-m", "out", *DDIM), expected) >= 60
    assert decibels(generate(binary, "-m", tiny, "--lora", "out/adapter.safetensors", *DDIM), expected) >= 60

    factors = {
        name: [model.get_parameter(name.replace(".weight", f".lora_{part}.ours.weight")) for part in "AB"]
        for name in states[0]
    }
    for name, pair in factors.items():
        for factor, values in zip(pair, np.split(states[0][name][0], [pair[0].numel()]), strict=True):
            factor.data = torch.tensor(values).view_as(factor)
            factor.requires_grad_()
    loss_of(model, image, 5).backward()
    torch.nn.utils.clip_grad_norm_([factor for pair in factors.values() for factor in pair], 1.0)
    for name, pair in factors.items():
        gradient = torch.cat([factor.grad.flatten() for factor in pair]).numpy()
        ours = 10 * (states[1][name][1] - 0.9 * states[0][name][1])
        assert np.linalg.norm(ours - gradient) <= 2e-4 * np.linalg.norm(gradient), name


def test_other_tools_adapters_are_scaled_and_one_that_does_not_fit_is_refused(binary, tiny, refused):
    layer, model = "mid_block.attentions.0.to_v", unet()
    down, up = torch.randn(2, 24).half(), torch.randn(24, 2).half()
    model.get_parameter(f"{layer}.weight").data += 0.25 * up.float() @ down.float()
    expected, kohya = sample(model, diffusers.DDIMScheduler(), 4, 3), "lora_unet_" + layer.replace(".", "_")
    stated = {"lora_adapter_metadata": json.dumps({"unet.r": 2, "unet.lora_alpha": 0.5})}
    for tensors, metadata in [
        ({f"{kohya}.lora_down.weight": down, f"{kohya}.lora_up.weight": up, f"{kohya}.alpha": torch.tensor(0.5)}, None),
        ({f"unet.{layer}.lora_A.weight": down, f"unet.{layer}.lora_B.weight": up}, stated),
    ]:
        safetensors.torch.save_file(tensors, "lora.safetensors", metadata)
        assert decibels(generate(binary, "-m", tiny, "--lora", "lora.safetensors", *DDIM), expected) >= 60
    for tensors, word in [
        ({"unet.other.lora_A.weight": down, "unet.other.lora_B.weight": up}, "other"),
        ({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up[:5].clone()}, "[5, 2]"),
        ({f"{layer}.lora_A.weight": down}, "only one"),
        ({f"{layer}.oft_blocks": down}, "oft_blocks"),
    ]:
        safetensors.torch.save_file(tensors, "lora.safetensors")
        refused(["generate", "-m", tiny, "--lora", "lora.safetensors"], ["--lora", word])


@pytest.mark.parametrize(("dynamo", "changes"), [(False, {}), (True, {"resnet_time_scale_shift": "scale_shift"})])
def test_a_graph_from_pytorch_trains_as_our_own_does(binary, dynamo, changes):
    one_picture()
    write_onnx(unet(**changes), torch.tensor([1.5]), dynamo)
    save_pipeline(unet(**changes), "model")
    for model, output in [("model", "ours"), ("model.onnx", "theirs")]:
        finetune(binary, model, "--iterations", 10, "--precision", "f32", output=output)
    assert losses("theirs")["loss"][1:] == pytest.approx(losses("ours")["loss"][1:], rel=0.01)
    assert losses("theirs")["held_out_loss"][-1] < 0.99 * losses("theirs")["held_out_loss"][0]


def test_an_operator_without_a_gradient_is_refused_by_name(refused):
    names = {}
    exec(CUSTOM, names)
    torch.onnx.export(names["Net"](), (torch.randn(1, 2, 10, 12), torch.ones(1)), "net.onnx", dynamo=False)
    refused(["finetune", "-m", "net.onnx", "--data", pictures("data", 2), "-o", "out"], ["ConvTranspose", "Tanh"])


def write_config(**changes):
    Path("net.json").write_text(json.dumps(SMALL | {"_class_name": "UNet2DModel"} | changes))
    return ["--from-scratch", "net.json"]


@pytest.mark.parametrize("process", [[], ["--process", "blurring", "--blur", 2]])
def test_a_new_network_learns_to_make_images_like_its_data(binary, process):
    Path("data").mkdir()
    stripes = np.where(np.arange(8) % 4 < 2, 40, 215).astype(np.uint8) * np.ones((8, 1), np.uint8)
    for number, pixels in enumerate([stripes, stripes.T]):
        Image.fromarray(pixels).save(f"data/{number}.png")
    config = write_config(sample_size=8, in_channels=1, out_channels=1, block_out_channels=(32, 32))
    run(binary, "finetune", *config, *process, "--data", "data", "-o", "out", "--iterations", 1500, "--batch-size", 16)
    assert json.loads(Path("out/fewstep.json").read_text())["schedule"].get("blur") == (2 if process else None)
    images = generate(binary, "-m", "out", "-b", 32, "--sampler", "ddpm", "--steps", 100)[:, 0]
    errors = np.array([np.abs(images - (data / 127.5 - 1)).mean((1, 2)) for data in (stripes, stripes.T)])
    # The two pictures are 0.69 apart by this measure.
    assert np.median(errors.min(0)) < 0.1 and 4 <= errors.argmin(0).sum() <= 28


def test_both_heads_learn_a_known_variance(binary, refused):
    """Each pixel is Gaussian and independent, with one deviation in the first channel and another in the rest."""
    import onnxruntime

    Path("data").mkdir()
    deviations = np.array([0.3, 0.1, 0.1])
    for number, image in enumerate(np.random.default_rng(0).normal(0, deviations, (1000, 8, 8, 3))):
        Image.fromarray(((image.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8)).save(f"data/{number}.png")
    # Only the first tenth of DDPM's schedule, over which the variance of the noise changes most.
    schedule = ["--beta-end", 0.004, "--train-timesteps", 100]
    config, options = (
        write_config(sample_size=8, block_out_channels=(32, 32)),
        ["--batch-size", 16, "--iterations", 600],
    )
    run(binary, "finetune", *config, *schedule, "--data", "data", "-o", "plain", *options)
    refused(["generate", "-m", "plain", "--sampler", "ddpm", "--variance", "sn"], ["finetune --variance sn"], code=2)
    finetune(binary, "plain", "--variance", "sn", *options, "--learning-rate", 3e-3, output="one")
    finetune(binary, "one", "--variance", "npr", *options, "--learning-rate", 3e-3, output="both")
    assert Path("both/denoiser.weights").read_bytes() == Path("plain/denoiser.weights").read_bytes()

    session, squares = onnxruntime.InferenceSession("both/denoiser.onnx"), np.cumprod(1 - np.linspace(1e-4, 0.004, 100))
    for time in (30, 80):
        signal, noise = squares[time] * deviations**2, 1 - squares[time]
        noisy = np.random.default_rng(1).normal(0, np.sqrt(signal + noise), (64, 8, 8, 3)).transpose(0, 3, 1, 2)
        inputs = {"sample": noisy.astype(np.float32), "timestep": np.full(64, time, np.float32)}
        for head in session.run(["variance_head_sn", "variance_head_npr"], inputs):
            assert head.mean((0, 2, 3)) == pytest.approx(signal / (signal + noise), abs=0.08)

    def spread(*options):
        """How far the images are from those with the checkpoint's own variance."""
        images = generate(binary, "-m", "both", "--sampler", "ddpm", "--steps", 4, "-b", 32, *options)
        return (images - generate(binary, "-m", "both", "--sampler", "ddpm", "--steps", 4, "-b", 32))[:, 0].std()

    for head in ("sn", "npr"):
        exact = ["--variance", head, "--precision", "f32"]
        assert spread(*exact) > 0.01 and spread(*exact, "--backend", "ort") == pytest.approx(spread(*exact), rel=1e-3)
    finetune(binary, "both", "--iterations", 1, output="moved")
    assert "variance_heads" not in json.loads(Path("moved/fewstep.json").read_text())
