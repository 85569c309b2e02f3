"""Pictures with text, in the forms in which people keep them, through a tiny SmolVLM and a tiny Qwen3.5."""

import base64
import json

import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image
from recent_families import MODELS_THAT_SEE
from support import read_json, save_images, save_tokenizer, tiny_model

import ptq_cli
from ptq_cli.adapters.open import open_source
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Request
from ptq_cli.models.code import ModelCode
from ptq_cli.models.streamed import StreamedModel, weights_of

TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
)
QUESTION, ANSWER = "w1 w2 w3", "w4 w5 w6 w7 w8 w9"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    def save(family):
        save_tokenizer(folder := tmp_path_factory.mktemp(family))
        tokenizer, settings = transformers.AutoTokenizer.from_pretrained(folder), MODELS_THAT_SEE[family]
        if family == "idefics3":
            images = transformers.Idefics3ImageProcessorPil(
                max_image_size={"longest_edge": 64}, size={"longest_edge": 64}
            )
            template = TEMPLATE.replace("PICTURE", "<image>")
            processor = transformers.Idefics3Processor(images, tokenizer, 16, chat_template=template)
            processor.save_pretrained(folder)
            ids = {"image_token_id": processor.image_token_id}
        else:
            names = {
                "image": "image_pad",
                "video": "video_pad",
                "vision_start": "vision_start",
                "vision_end": "vision_end",
            }
            tokenizer.add_tokens([f"<|{each}|>" for each in names.values()], special_tokens=True)
            ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{each}|>") for key, each in names.items()}
            tokenizer.chat_template = TEMPLATE.replace("PICTURE", "<|vision_start|><|image_pad|><|vision_end|>")
            tokenizer.save_pretrained(folder)
            sizes = {"shortest_edge": 1024, "longest_edge": 4096}
            transformers.Qwen2VLImageProcessorPil(patch_size=8, size=sizes).save_pretrained(folder)
        tiny_model(family, **settings | ids).save_pretrained(folder)
        return folder

    return {family: save(family) for family in ("idefics3", "qwen3_5")}


@pytest.fixture
def pictures(tmp_path):
    save_images(tmp_path / "pictures", 12)
    return sorted((tmp_path / "pictures").iterdir())


def table(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def chat(part):
    question = [part, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}]


def loaded(folder, data):
    source = open_source(folder)
    model = StreamedModel(source, ModelCode(), weights_of(source)).model
    return load_dataset(Request(data, 4, None, 0), Reader(model, folder, False, source))


def llava(question):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": ANSWER}]


FORMS = {
    "part": lambda path: {"messages": chat({"type": "image", "image": f"pictures/{path.name}"})},
    "absolute": lambda path: {"messages": chat({"type": "image", "path": str(path)})},
    "OpenAI": lambda path: {
        "messages": chat(
            {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(path.read_bytes()).decode()}"}}
        )
    },
    "LLaVA": lambda path: {"image": f"pictures/{path.name}", "conversations": llava(f"<image>\n{QUESTION}")},
    "no placeholder": lambda path: {"image": str(path), "question": QUESTION, "answer": ANSWER},
    "Parquet": lambda path: {
        "images": [{"bytes": path.read_bytes(), "path": "x"}],
        "messages": chat({"type": "image"}),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_a_row_gives_what_the_processor_does(seeing, pictures, tmp_path, form):
    data = table(tmp_path / f"rows.{'parquet' if form == 'Parquet' else 'jsonl'}", [FORMS[form](pictures[0])])
    (batch,) = loaded(seeing["idefics3"], data).batches()
    messages = chat({"type": "image", "image": Image.open(pictures[0])})
    processor = transformers.AutoProcessor.from_pretrained(seeing["idefics3"])
    expected = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    found = batch.inputs | batch.pictures.inputs()
    assert found.keys() == expected.keys() - {"attention_mask"}
    assert all(torch.equal(found[key], expected[key]) for key in found)


def test_bad_pictures_are_named_with_their_rows(seeing, pictures, tmp_path, tiny):
    def rows(*images):
        return table(tmp_path / "rows.jsonl", [{"image": str(each), "caption": ANSWER} for each in images])

    with pytest.raises(ptq_cli.InputError, match=r"'gone\.png' in row 2 of rows\.jsonl is missing"):
        loaded(seeing["idefics3"], rows(pictures[0], "gone.png"))
    dataset = loaded(seeing["idefics3"], rows(pictures[0], "https://example.invalid/a.png"))
    assert len(dataset.samples) == 1 and "row 2 gives its picture by a URL" in dataset.notes[0]
    pictures[1].write_text("no picture")
    with pytest.raises(ptq_cli.InputError, match=r"row 2 of rows\.jsonl is not a readable image"):
        loaded(seeing["idefics3"], rows(*pictures[:2]))
    with pytest.raises(ptq_cli.InputError, match="cannot see"):
        loaded(tiny(), table(tmp_path / "rows.jsonl", [FORMS["part"](pictures[0])]))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_folder_calibrates_the_tower_and_judges_it(seeing, pictures, quantized, family):
    source, data = seeing[family], str(pictures[0].parent)
    keys = {"scheme": "w4a16", "group_size": 32, "quantize_vision": True, "ignore": ["*patch_embed*"]}
    folders = quantized(source, **keys), quantized(source, **keys, calibration={"data": data, "samples": 8})
    manifest = read_json(folders[1] / "ptq_manifest.json")
    layers = [each for each in manifest["tensors"].values() if each["quantized"]]
    assert manifest["calibration"]["pictures"] == 8 and manifest["quality"]["basis"] == "held-back samples"
    assert {(each["rounding"]["kind"], each.get("fallback")) for each in layers} == {("realign", None)}
    without, with_data = (ptq_cli.evaluate(each, source, data, samples=3) for each in folders)
    assert with_data["kl"] < without["kl"] and not with_data["unmeasured"]


def test_a_few_pictures_among_much_text_reach_the_verdict(seeing, pictures, tmp_path, quantized):
    rows = [{"text": f"{ANSWER} w{number % 90}"} for number in range(300)] + list(map(FORMS["LLaVA"], pictures[:2]))
    calibration = {"data": table(tmp_path / "rows.jsonl", rows), "samples": 4}
    folder = quantized(seeing["idefics3"], quantize_vision=True, calibration=calibration)
    manifest = read_json(folder / "ptq_manifest.json")
    assert manifest["calibration"]["pictures"] and not manifest["quality"].get("unmeasured_layers")
