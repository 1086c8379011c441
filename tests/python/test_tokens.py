"""Tokens that have been added to a model's vocabulary."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import pipelines
from common import generate, psnr

OPTIONS = ["-m", "model", "--sampler", "ddim", "--spacing", "leading", "--steps", 2, "-s", 3, "--precision", "f32"]


def image(made, prompt="the cat"):
    return pipelines.image(made, 3, prompt=prompt, num_inference_steps=2)


@pytest.fixture
def made():
    pipeline = pipelines.pipeline("small-1")
    pipeline.save_pretrained("model")
    return pipeline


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
