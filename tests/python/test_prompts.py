"""The syntax of prompts, textual inversions and clip skip. diffusers gets the context of the web UI's rule."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image, PngImagePlugin

from common import notes, run
from stable import assert_differs, assert_is_remade, assert_same, ours, saved, theirs

FIXTURES = Path(__file__).parent.parent / "fixtures"


@torch.no_grad()
def encoded(made, chunks):
    """The arguments for diffusers. A chunk is a list of texts, each with its weight."""
    is_xl = hasattr(made, "text_encoder_2")
    contexts = []
    for suffix in ("", "_2") if is_xl else ("",):
        words, encoder = getattr(made, f"tokenizer{suffix}"), getattr(made, f"text_encoder{suffix}")
        outputs, weighted = [], []
        for chunk in chunks:
            tokens = [(id, weight) for text, weight in chunk for id in words(text).input_ids[1:-1]]
            tokens = [(words.bos_token_id, 1), *tokens, (words.eos_token_id, 1)]
            ids, weights = zip(*tokens + [(words.pad_token_id, 1)] * (77 - len(tokens)), strict=True)
            outputs.append(encoder(torch.tensor([ids]), output_hidden_states=True))
            hidden = outputs[-1].hidden_states[-2] if is_xl else outputs[-1].last_hidden_state
            scaled = hidden * torch.tensor(weights)[:, None]
            weighted.append(scaled * hidden.mean() / scaled.mean())
        contexts.append(torch.cat(weighted, 1))
    pooled = {"pooled_prompt_embeds": outputs[0].text_embeds} if is_xl else {}
    return {"prompt_embeds": torch.cat(contexts, 2)} | pooled


def attentive(name):
    """A model whose image shows any change in its context."""
    made = saved(name)
    for block in made.unet.modules():
        if hasattr(block, "attn2"):
            block.attn2.to_v.weight.data *= 20
    made.save_pretrained("model")
    return made


@pytest.mark.parametrize("name", ["small-2", "small-xl"])
def test_weights_breaks_and_chunks_follow_the_web_ui(binary, name):
    made = attentive(name)
    cases = {
        "a (red:1.4) ((fox)) [[in]] \\(snow\\)": [
            [("a", 1), ("red", 1.4), ("fox", 1.21), ("in", 1 / 1.21), ("(snow)", 1)]
        ],
        "the (cat BREAK dog:0.5)": [[("the", 1), ("cat", 0.5)], [("dog", 0.5)]],
        "a " * 160: [[("a " * 75, 1)], [("a " * 75, 1)], [("a " * 10, 1)]],
        "a " * 60 + ", " + "b " * 20: [[("a " * 60 + ",", 1)], [("b " * 20, 1)]],
    }
    for prompt, chunks in cases.items():
        assert_same(
            ours(binary, "--cfg-scale", 1, prompt=prompt), theirs(made, guidance_scale=1, **encoded(made, chunks))
        )
    plain = theirs(made, prompt="a (red:1.4) BREAK <lora:x:1>", guidance_scale=1)
    assert_same(ours(binary, "--cfg-scale", 1, "--plain-prompt", prompt="a (red:1.4) BREAK <lora:x:1>"), plain)
    assert_differs(ours(binary, prompt="a (red:1.4) fox"), ours(binary, prompt="a red fox"))


def test_prompts_of_unlike_lengths_each_keep_their_own(binary):
    made = attentive("small-1")
    positive, negative = ([[(word, 1)] for word in words] for words in ("abc", "de"))
    contexts = [encoded(made, chunks)["prompt_embeds"] for chunks in (negative, positive)]
    forward = made.unet.forward

    def each_alone(sample, timestep, **_):
        """The web UI runs them one after the other."""
        return [torch.cat([forward(sample[:1], timestep, context).sample for context in contexts])]

    made.unet.forward = each_alone
    assert_same(ours(binary, "-n", "d BREAK e", prompt="a BREAK b BREAK c"), theirs(made))
    said = notes(binary, "generate", "-m", "model", "--steps", 1, "-p", "a BREAK " * 7, "-n", "b BREAK " * 5)
    assert "padded with empty chunks" in said


def test_clip_skip_applies_to_both_prompts(binary, refused):
    made = attentive("small-1")
    # diffusers looks for the final norm where transformers once had it.
    vars(made.text_encoder)["text_model"] = made.text_encoder
    positive, negative = (made.encode_prompt(text, "cpu", 1, False, clip_skip=1)[0] for text in ("the cat", "fog"))
    expected = theirs(made, prompt_embeds=positive, negative_prompt_embeds=negative)
    assert_same(ours(binary, "-n", "fog", "--clip-skip", 2, prompt="the cat"), expected)
    assert_differs(ours(binary, "-n", "fog", "--clip-skip", 1, prompt="the cat"), expected)
    refused(["generate", "-m", "model", "-p", "", "--clip-skip", 3], ["--clip-skip", "1 to 2"], code=2)
    refused(["generate", "-m", FIXTURES / "bundle-v3", "-p", "", "--clip-skip", 2], ["earlier release"], code=2)


def test_textual_inversions_are_diffusers_in_each_form(binary, refused):
    made = attentive("small-1")
    vectors = torch.randn(3, 20)
    torch.save(
        {"string_to_token": {"*": 265}, "string_to_param": {"*": torch.nn.Parameter(vectors)}, "step": 5}, "Ink.pt"
    )
    safetensors.torch.save_file({"emb_params": vectors}, "ink.safetensors")
    torch.save({"<ink>": vectors}, "learned_embeds.bin")
    without = theirs(made, prompt="the <ink> cat", negative_prompt="<ink>")
    made.text_encoder.resize_token_embeddings(len(made.tokenizer))
    made.load_textual_inversion("learned_embeds.bin")
    expected = theirs(made, prompt="the <ink> cat", negative_prompt="<ink>")
    assert_differs(expected, without)
    for file, word in [("Ink.pt", "INK"), ("ink.safetensors", "ink"), ("learned_embeds.bin", "<ink>")]:
        assert_same(ours(binary, "--embedding", file, "-n", word, prompt=f"the {word} cat"), expected)
    options = ["-m", "model", "--embedding", "Ink.pt", "--steps", 1]
    assert "`Ink`" in notes(binary, "generate", *options, "-p", "inks")
    assert_is_remade(binary, *options, "-p", "(ink)", "--clip-skip", 2)
    refused(["generate", *options, "--embedding", "ink.safetensors", "-p", ""], ["rename"])
    refused(["generate", "-m", "Ink.pt", "-p", ""], ["textual inversion", "--embedding"])


def test_sdxl_s_inversions_have_vectors_for_both_encoders(binary, refused):
    made = attentive("small-xl")
    vectors = {"clip_l": torch.randn(2, 20), "clip_g": torch.randn(2, 24)}
    safetensors.torch.save_file(vectors, "ink.safetensors")
    for key, suffix in [("clip_l", ""), ("clip_g", "_2")]:
        parts = {part: getattr(made, part + suffix) for part in ("tokenizer", "text_encoder")}
        made.load_textual_inversion(vectors[key], token="ink", **parts)
    assert_same(
        ours(binary, "--embedding", "ink.safetensors", prompt="the ink cat"), theirs(made, prompt="the ink cat")
    )
    saved("small-1", "classic")
    refused(["generate", "-m", "classic", "--embedding", "ink.safetensors", "-p", "ink"], ["is for SDXL"])


def test_a_tag_names_an_adapter_in_the_folder(binary, refused):
    saved("small-1")
    Path("loras/styles").mkdir(parents=True)
    layer = "lora_unet_mid_block_attentions_0_proj_out"
    factors = {
        f"{layer}.lora_down.weight": torch.randn(2, 40, 1, 1),
        f"{layer}.lora_up.weight": torch.randn(40, 2, 1, 1),
    }
    safetensors.torch.save_file(factors, "loras/styles/ink.safetensors")
    tagged = ours(binary, "--lora-dir", "loras", prompt="the <lora:ink:0.7>cat")
    assert_same(tagged, ours(binary, "--lora", "loras/styles/ink.safetensors:0.7", prompt="the cat"), least=190)
    assert_differs(tagged, ours(binary, prompt="the cat"))
    options = ["-m", "model", "--steps", 1, "--lora-dir", "loras"]
    assert_is_remade(binary, *options, "-p", "the cat <lora:ink:0.7>", "--lora", "loras/styles/ink.safetensors:-1")
    safetensors.torch.save_file({key: 2 * factor for key, factor in factors.items()}, "loras/styles/ink.safetensors")
    assert "ink.safetensors has changed" in notes(binary, "info", "first.png")
    refused(["generate", "-m", "model", "-p", "<lora:ink:1>"], ["--lora-dir"], code=2)
    refused(["generate", *options, "-p", "<lora:oil:1>"], ["<lora:oil:1>", "no such file"], code=2)
    refused(["generate", *options, "-p", "", "-n", "<lora:ink:1>"], ["--negative-prompt", "no effect"], code=2)


def test_what_cannot_be_meant_is_named(binary, refused):
    saved("small-1")
    for prompt, words in [
        ("(a:1.2.3)", ["1.2.3"]),
        ("(" * 200 + "a", ["beyond 100"]),
        ("a BREAK " * 65, ["65 chunks"]),
    ]:
        refused(["generate", "-m", "model", "-p", prompt], ["--prompt", *words], code=2)
    assert "`[a:b:0.5]`" in notes(binary, "generate", "-m", "model", "--steps", 1, "-p", "[a:b:0.5]")


def test_brackets_in_an_earlier_release_s_picture_stay_text(binary):
    options = [{"option": "model", "value": "owner/model"}, {"option": "prompt", "value": "a (red) fox"}]
    for version, is_plain in [("0.5.0", True), ("0.6.0", False)]:
        texts = PngImagePlugin.PngInfo()
        texts.add_text("fewstep", json.dumps({"options": options, "version": version}))
        Image.new("RGB", (8, 8)).save("picture.png", pnginfo=texts)
        assert ("--plain-prompt" in run(binary, "info", "picture.png")) == is_plain
