"""What lies beside a model's tensors and changes its image: an adapter's scale, and added tokens."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import pipelines
from common import generate, notes, psnr
from networks import edit_json

OPTIONS = ["-m", "model", "--sampler", "ddim", "--spacing", "leading", "--steps", 2, "-s", 3, "--precision", "f32"]
SCALES = [
    {},
    {"use_rslora": True},
    {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"attn2.to_v": 3, "to_out.0": 1}},
]


def lora(targets=("to_q", "to_v", "to_out.0"), **more):
    return peft.LoraConfig(r=4, lora_alpha=10, target_modules=list(targets), init_lora_weights=False, **more)


def image(made, prompt="the cat"):
    return pipelines.image(made, 3, prompt=prompt, num_inference_steps=2)


@pytest.fixture
def made():
    pipeline = pipelines.pipeline("small-1")
    pipeline.save_pretrained("model")
    return pipeline


@pytest.mark.parametrize("scale", SCALES)
def test_an_adapter_has_the_scale_that_peft_saved_beside_it(binary, made, scale):
    peft.get_peft_model(made.unet, lora(**scale)).save_pretrained("adapter")
    expected = image(made)
    for path in ("adapter", "adapter/adapter_model.safetensors"):
        assert psnr(generate(binary, *OPTIONS, "-p", "the cat", "--lora", path), expected) >= 80
    edit_json(Path("adapter/adapter_config.json"), lora_alpha=4)
    assert psnr(generate(binary, *OPTIONS, "-p", "the cat", "--lora", "adapter"), expected) < 60


@pytest.mark.parametrize("scale", SCALES)
def test_an_adapter_has_the_scale_that_diffusers_saved_within_it(binary, made, scale):
    made.unet.add_adapter(lora(**scale))
    made.unet.save_lora_adapter("adapter")
    assert psnr(generate(binary, *OPTIONS, "-p", "the cat", "--lora", "adapter"), image(made)) >= 80


def test_peft_s_adapter_for_the_text_encoder(binary, made):
    peft.get_peft_model(made.text_encoder, lora(["q_proj", "v_proj"])).save_pretrained("adapter")
    assert psnr(generate(binary, *OPTIONS, "-p", "the cat", "--lora", "adapter"), image(made)) >= 80


def test_an_adapter_s_settings_that_are_missing_or_do_not_fit(binary, made, refused):
    peft.get_peft_model(made.unet, lora()).save_pretrained("adapter")
    command, config = ["generate", *OPTIONS, "-p", "", "--lora", "adapter"], Path("adapter/adapter_config.json")
    saved = config.read_text()
    for changes in ({"r": 8}, {"lora_alpha": float("nan")}, {"init_lora_weights": "pissa"}, {"peft_type": "LOHA"}):
        edit_json(config, **changes)
        refused(command, [*changes, "adapter"])
        config.write_text(saved)
    config.unlink()
    for _ in range(2):
        assert "alpha is assumed" in notes(binary, *command, "-o", "out.npy")


def keep_only(form, words):
    """Leaves the added tokens in one of the places that versions of transformers have put them."""
    folder = Path("model/tokenizer")
    whole = json.loads((folder / "tokenizer.json").read_text())
    config = {"model_max_length": 77, "tokenizer_class": "CLIPTokenizer"}
    if form != "tokenizer.json":
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *pipelines.MERGES, ""]))
    if form == "added_tokens.json":
        new = {token: id for token, id in words.get_added_vocab().items() if token not in whole["model"]["vocab"]}
        (folder / form).write_text(json.dumps(new, sort_keys=True))
        (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": ["<Mark>"]}))
    if form == "added_tokens_decoder":
        config[form] = {str(token.pop("id")): token for token in whole["added_tokens"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, sort_keys=True))


@pytest.mark.parametrize("form", ["tokenizer.json", "added_tokens.json", "added_tokens_decoder"])
def test_added_tokens_are_transformers(binary, made, form):
    # Their ids pass 1,000, where the order of their digits is not that of the numbers.
    made.tokenizer.add_tokens([f"<filler-{number}>" for number in range(470)] + ["<Cat-Toy>", "<Cat-Toy>_1", "sks"])
    made.tokenizer.add_tokens(["<Mark>"], special_tokens=True)
    made.tokenizer.add_tokens([f"<style-{number}>" for number in range(12)])
    made.text_encoder.resize_token_embeddings(len(made.tokenizer), mean_resizing=False)
    with torch.no_grad():
        made.text_encoder.get_input_embeddings().weight.normal_()
    shutil.rmtree("model")
    made.save_pretrained("model")
    keep_only(form, made.tokenizer)
    made.tokenizer = transformers.CLIPTokenizer.from_pretrained("model/tokenizer")
    assert len(made.tokenizer) > 1000
    assert psnr(image(made, "<style-1>"), image(made, "<style-11>")) < 70
    for prompt in ["a <Cat-Toy> <Cat-Toy>_1, in <style-11>", "<cat-toy>SKS tasks", "<Mark> <mark><style-1><filler-9>"]:
        assert psnr(generate(binary, *OPTIONS, "-p", prompt), image(made, prompt)) >= 85, prompt
