"""The commands of docs/guides/, on tiny models."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support import words

GUIDES = sorted(Path(__file__).parents[2].glob("docs/guides/*.md"))


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_each_command_succeeds(ptq, talker, tiny, texts, tmp_path, guide):
    (tmp_path / "MODEL").symlink_to(talker(num_hidden_layers=1, initializer_range=0.02))
    (tmp_path / "ENCODER").symlink_to(tiny("bert"))
    lines = texts["prose"].splitlines()[2:]
    for name, own in (("train", [texts["prose"]] * 2), ("held-out", ["\n".join(reversed(lines))])):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in own))
    (tmp_path / "train.txt").write_text(words(900))
    (tmp_path / "labelled.tsv").write_text("text\tlabel\n" + "".join(f"{words(8, n)}\t{n % 2}\n" for n in range(9)))
    commands = re.search(r"```sh\n(.*?)```", guide.read_text(), re.S)[1].splitlines()
    for command, _, rest in (each.partition(" | tail -n 1 > ") for each in commands if each.startswith("ptq")):
        done = ptq(*shlex.split(command)[1:], *["--no-speed"] * command.startswith("ptq eval"))
        assert done.code == 0, done.err
        if rest:
            (tmp_path / rest).write_text(done.out.splitlines()[-1])
