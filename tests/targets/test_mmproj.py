"""Each kind of mmproj in llama.cpp's libmtmd, against transformers' embeddings of the same picture."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from llama_cpp import measured, needs_llama_cpp, tensors_in
from PIL import Image
from recent_families import MODELS_THAT_SEE
from support import relative_error

import ptq_cli

pytestmark = [needs_llama_cpp, pytest.mark.xdist_group("mmproj")]

NORMALIZED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}


@pytest.fixture(scope="module")
def embed_picture(tmp_path_factory):
    program = tmp_path_factory.mktemp("mtmd") / "embed_picture"
    prefix = Path(shutil.which("llama-mtmd-cli")).resolve().parents[1]
    places = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib,--allow-shlib-undefined"]
    source = Path(__file__).with_name("embed_picture.cpp")
    subprocess.run(["g++", source, *places, "-lmtmd", "-lllama", "-lggml", "-o", program], check=True)
    return program


@torch.no_grad()
def embeddings(family, source, picture):
    """Of a picture whose size no processor changes."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    pixels = (torch.tensor(np.array(picture)) / 255 - torch.tensor(NORMALIZED["image_mean"])) / torch.tensor(
        NORMALIZED["image_std"]
    )
    pixels = pixels.permute(2, 0, 1)[None]
    if family.startswith("qwen"):
        inputs = transformers.Qwen2VLImageProcessorPil(patch_size=8, do_resize=False, **NORMALIZED)(picture)
        found = model.get_image_features(*map(torch.tensor, (inputs["pixel_values"], inputs["image_grid_thw"])))
        stacked = [x[0] if isinstance(x, tuple) else x for x in getattr(found, "deepstack_features", None) or ()]
        return torch.cat([found.pooler_output[0], *stacked], dim=1)
    if family == "gemma4":
        inputs = transformers.Gemma4ImageProcessorPil(patch_size=8, do_resize=False)(picture, return_tensors="pt")
        return model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"]).pooler_output[0]
    if family == "mistral3":
        found = model.get_image_features(pixels, image_sizes=torch.tensor([picture.size[::-1]])).pooler_output[0]
        rows = found.view(picture.height // 16, -1, found.shape[1])
        token = transformers.AutoTokenizer.from_pretrained(source).convert_tokens_to_ids("[IMG_BREAK]")
        breaks = model.get_input_embeddings().weight[token].expand(len(rows), 1, -1)
        return torch.cat([rows, breaks], dim=1).flatten(0, 1)[:-1]
    return model.get_image_features(pixels[None] if family == "idefics3" else pixels).pooler_output[0]


@pytest.mark.parametrize("family", MODELS_THAT_SEE)
def test_both_files(talker, to_gguf, quantized, embed_picture, texts, tmp_path, family):
    def enliven(model):
        for matrix in (each for each in model.parameters() if each.ndim > 1 and not each.any()):
            matrix.normal_(std=0.1)

    source = talker(family, torch.float32, edit=enliven, **MODELS_THAT_SEE[family])
    file, document = to_gguf(source, scheme="Q5_0")
    mmproj = file.with_name(f"mmproj-{file.name}")
    assert f"--mmproj {mmproj}" in document["load_with"][0]
    assert measured(file, quantized(source, scheme="Q5_0"), texts["prose"])[0] < 0.008
    height, width, tokens = {"gemma4": (48, 72, 6), "gemma3": (64, 64, 0), "idefics3": (64, 64, 0)}.get(
        family, (32, 48, 6)
    )
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    picture.save(png := tmp_path / "picture.png")
    done = subprocess.run([embed_picture, file, mmproj, png, str(tokens), tmp_path / "out"], capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    found, expected = torch.tensor(np.fromfile(tmp_path / "out", np.float32)), embeddings(family, source, picture)
    if family == "gemma4":  # build 9222 normalizes after the last projection, and transformers before it
        found, expected = (torch.nn.functional.normalize(each.view(tokens, -1)).flatten() for each in (found, expected))
    assert relative_error(found, expected.flatten()) < 0.01


def test_a_tower_takes_q8_0_when_asked_and_goes_with_its_file(talker, to_gguf, ptq):
    source = talker("idefics3", **MODELS_THAT_SEE["idefics3"])
    file, _ = to_gguf(source, scheme="Q4_0", quantize_vision=True)
    mmproj = file.with_name(f"mmproj-{file.name}")
    assert tensors_in(mmproj)["v.blk.0.attn_q.weight"][0] == "Q8_0"
    mmproj.write_bytes(mmproj.read_bytes()[:-1] + b"x")
    assert mmproj.name in ptq("verify", file).err
    ptq_cli.quantize(talker(), file, force=True)
    assert not mmproj.exists()
    mmproj.write_text("the user's own")
    assert ptq("quantize", source, "-o", file, "--force").code == 2 and mmproj.read_text() == "the user's own"


def test_a_ladder_has_one_mmproj(talker, ptq, tmp_path):
    source = talker("idefics3", **MODELS_THAT_SEE["idefics3"])
    for schemes in ("Q4_0,BF16", "Q4_0,Q8_0"):
        assert ptq("quantize", source, "--name", "M", "--scheme", schemes, "--card", "-o", "out").code == 0
    assert [each.name for each in (tmp_path / "out").glob("mmproj*")] == ["mmproj-M.gguf"]
    assert "--mmproj mmproj-M.gguf" in (tmp_path / "out" / "README.md").read_text()
    assert ptq("verify", "out/M-Q8_0.gguf").code == 0
