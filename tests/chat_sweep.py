"""Chat rows in many forms, against `apply_chat_template` under templates of many styles.

`python tests/chat_sweep.py [STYLE...]` runs every case, with three real models' templates too. pytest runs a sample.
"""

import csv
import json
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pyarrow.parquet
import tokenizers
import transformers
from support import tiny_model

from ptq_cli import InputError
from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Request


@dataclass(frozen=True)
class Style:
    """A template, and the forms of content and of arguments that it takes: the first for a row in any other."""

    template: str
    contents: tuple = ("text",)
    arguments: tuple = ("object",)
    has_processor: bool = False


def turns(body, start=""):
    return start + "{% for m in messages %}<{{ m.role }}>" + body + "</>\n{% endfor %}"


def calls(arguments):
    return "{% for c in m.tool_calls or [] %}[{{ c.function.name }} " + arguments + "]{% endfor %}"


TEXT, PARTS = "{{ m.content }}", "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}|{% endif %}{% endfor %}"
EITHER = "{% if m.content is string %}" + TEXT + "{% else %}" + PARTS + "{% endif %}"
AS_JSON, TOOLS = calls("{{ c.function.arguments | tojson }}"), "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
BOTH, ANY = ("text", "parts", "parts for the user"), ("object", "text")
STYLES = {
    "prints": Style(turns(TEXT + AS_JSON, "{{ bos_token }}" + TOOLS)),
    "adds": Style(turns("{{ m.content + '.' }}" + calls("{{ c.function.arguments + '' }}")), arguments=("text",)),
    "trims": Style(turns("{{ m.content | trim }}" + calls("{{ c.function.arguments }}")), arguments=ANY),
    "shouts": Style(turns("{% if m.content is string %}{{ m.content | upper }}{% endif %}" + AS_JSON)),
    "only parts": Style(turns(PARTS + AS_JSON, TOOLS), ("parts",)),
    "demands parts": Style(
        turns("{{ raise_exception('No list') if m.content is string }}" + PARTS + AS_JSON), ("parts",)
    ),
    "selects parts": Style(
        turns("{{ m.content | selectattr('type', 'equalto', 'text') | map(attribute='text') | join(' ') }}"),
        ("parts",),
        ANY,
    ),
    "parts for the user": Style(
        turns("{% if m.role == 'user' %}" + PARTS + "{% else %}" + TEXT + "{% endif %}" + AS_JSON),
        ("parts for the user",),
    ),
    "either": Style(turns(EITHER + AS_JSON, TOOLS), BOTH),
    "each argument": Style(
        turns(EITHER + calls("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}")), BOTH
    ),
    "one argument": Style(turns(TEXT + calls("{{ c.function.arguments.city }}"))),
    "no system": Style(turns("{% if m.role != 'system' %}" + TEXT + "{% endif %}"), arguments=ANY),
    "refuses roles": Style(
        turns("{{ raise_exception('Role') if m.role not in ('user', 'assistant') }}" + TEXT), arguments=ANY
    ),
    "thinks": Style(
        turns(
            "{{ m.reasoning_content }}{{ (m.content or '').split('</think>')[-1] }}" + AS_JSON,
            "{{ enable_thinking }}{% for d in documents or [] %}{{ d.text }}{% endfor %}",
        )
    ),
    "processor": Style(turns(PARTS + AS_JSON), ("parts",), has_processor=True),
    "processor with a start": Style(turns(EITHER + AS_JSON, "{{ bos_token }}"), BOTH, has_processor=True),
}
REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Style("", arguments=ANY),
    "HuggingFaceTB/SmolVLM-256M-Instruct": Style("", ("parts",), ANY, has_processor=True),
    "ibm-granite/granite-3.1-1b-a400m-instruct": Style("", arguments=ANY),
}

ASK, REPLY = {"role": "user", "content": "Wie spät ist's? {{ 1 }}"}, {"role": "assistant", "content": ' "None".\n'}
CALL = {"id": "call12345", "type": "function", "function": {"name": "clock", "arguments": {"city": "Bern"}}}
TOOL = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}
USE = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "12:00"}]
CHATS = {
    "exchange": ([ASK, REPLY], {}),
    "long": ([{"role": "system", "content": "Be brief."}, ASK, REPLY, ASK | {"content": "Und jetzt?"}, REPLY], {}),
    "tools": ([ASK, *USE, REPLY], {"tools": [TOOL]}),
    "thoughts": ([ASK, REPLY | {"content": "<think>Hm</think>Noon", "reasoning_content": "So"}], {}),
    "documents": ([ASK, REPLY], {"documents": [{"title": "Clock", "text": "It is noon."}], "enable_thinking": False}),
}


def in_form(messages, content, arguments):
    def message(each):
        if content == "parts" or (content != "text" and each["role"] == "user"):
            each = each | {"content": [{"type": "text", "text": each["content"]}]}
        if "tool_calls" in each and arguments == "text":
            each = each | {"tool_calls": [CALL | {"function": {"name": "clock", "arguments": '{"city": "Bern"}'}}]}
        return each

    return list(map(message, messages))


def share_gpt(messages):
    speakers = {"user": "human", "assistant": "gpt", "tool": "observation"}
    return [{"from": speakers.get(m["role"], m["role"]), "value": m["content"]} for m in messages]


LAYOUTS = {
    "messages": lambda chat: {"messages": chat},
    "with nulls": lambda chat: {"messages": [{"name": None, "tool_calls": None} | each for each in chat]},
    "prompt and completion": lambda chat: {"prompt": chat[:-1], "completion": chat[-1:]},
    "prompt and whole chosen": lambda chat: {"prompt": chat[:-1], "chosen": chat, "rejected": chat[:1]},
    "prompt and last exchange": lambda chat: {"prompt": chat[:-1], "chosen": chat[-2 if chat[-2] == chat[0] else -1 :]},
    "open chat and chosen": lambda chat: {"conversations": chat[:-1], "chosen": chat[-1], "rejected": chat[0]},
    "sharegpt": lambda chat: {"conversations": share_gpt(chat)},
    "sharegpt and chosen": lambda chat: {"conversations": share_gpt(chat[:-1]), "chosen": share_gpt(chat)[-1]},
}


def cases():
    for chat, content, arguments, layout, suffix in product(CHATS, BOTH, ANY, LAYOUTS, ("jsonl", "parquet", "csv")):
        is_plain = all(each.keys() == {"role", "content"} for each in CHATS[chat][0])
        # A column of Parquet has one type.
        is_storable = suffix != "parquet" or content != "parts for the user"
        if (chat == "tools" or arguments == "object") and (is_plain or "sharegpt" not in layout) and is_storable:
            yield chat, content, arguments, layout, suffix


def save_template(style, folder):
    """A tokenizer of bytes, so that any difference shows. Returns what owns the template."""
    alphabet = ["<s>", "<image>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    owner = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    owner.add_tokens("<image>", special_tokens=True)
    if not style.has_processor:
        owner.chat_template = style.template
        owner.save_pretrained(folder)
        return owner
    owner = transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), owner, 4, chat_template=style.template)
    owner.save_pretrained(folder)
    # Where older processors have it, and no tokenizer looks.
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": style.template}))
    return owner


def save_row(row, path):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([row, map(json.dumps, row.values())])
    else:
        path.write_text(json.dumps(row))


def reader_of(folder):
    reader = Reader(tiny_model(), folder, trusts_remote=False)
    reader.config.vocab_size = 1 << 20
    return reader


def outcome(style, owner, reader, case, scratch):
    """ "same", "same, with a note" on what the template leaves out, "refused" as by the owner, or what is wrong."""
    chat, content, arguments, layout, suffix = case
    messages, options = CHATS[chat]
    columns = {key: each for key, each in options.items() if key != "enable_thinking"}
    columns |= {"chat_template_kwargs": {"enable_thinking": False}} if "enable_thinking" in options else {}
    save_row(LAYOUTS[layout](in_form(messages, content, arguments)) | columns, path := scratch / f"row.{suffix}")
    taken = in_form(
        messages,
        content if content in style.contents else style.contents[0],
        arguments if arguments in style.arguments else style.arguments[0],
    )
    try:
        expected = owner.apply_chat_template([taken], tokenize=True, return_dict=True, **options)["input_ids"][0]
    except Exception:
        expected = None
    try:
        dataset = load_dataset(Request(str(path), 1, 1024, 0), reader)
    except InputError as error:
        return "refused" if expected is None else f"wrongly refused: {error}"
    if (found := dataset.samples[0].inputs["input_ids"].tolist()) != expected:
        return f"{reader.tokenizer.decode(found)!r} for {expected and reader.tokenizer.decode(expected)!r}"
    text = reader.tokenizer.decode(found).lower()
    texts = {"long": ["be brief"], "tools": ["bern", "12:00", "parameters"], "thoughts": ["so"]}
    is_whole = all(each in text for each in (texts | {"documents": ["it is noon"]}).get(chat, []))
    if is_whole == any("no place" in note for note in dataset.notes):
        return f"the notes are {dataset.notes} for {text!r}"
    return "same" if is_whole else "same, with a note"


GOOD = ("same", "same, with a note", "refused")


def real_owner(name, style):
    """The folder of a model's tokenizer, and what owns its template."""
    import huggingface_hub

    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.jinja"], ignore_patterns="*/*"))
    return folder, (transformers.AutoProcessor if style.has_processor else transformers.AutoTokenizer).from_pretrained(
        folder
    )


def main():
    total = Counter()
    transformers.logging.set_verbosity_error()
    for name, style in [each for each in (STYLES | REAL).items() if each[0] in (sys.argv[1:] or each)]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "model"
            folder, owner = real_owner(name, style) if name in REAL else (folder, save_template(style, folder))
            reader = reader_of(folder)
            found = {case: outcome(style, owner, reader, case, Path(scratch)) for case in cases()}
        counts = Counter(each if each in GOOD else "WRONG" for each in found.values())
        print(f"{name}: {dict(counts)}", flush=True)
        for case in [case for case in found if found[case] not in GOOD][:3]:
            print(f"  {case}: {found[case]}")
        total += counts
    print(f"All {total.total()} cases: {dict(total)}")
    return bool(total["WRONG"])


if __name__ == "__main__":
    sys.exit(main())
