"""A sample of tests/chat_sweep.py."""

import random

import chat_sweep
import pytest


def wrong_among(count, name, style, folder, owner, scratch):
    reader, cases = chat_sweep.reader_of(folder), random.Random(name).sample(list(chat_sweep.cases()), count)
    found = {case: chat_sweep.outcome(style, owner, reader, case, scratch) for case in cases}
    return {case: outcome for case, outcome in found.items() if outcome not in chat_sweep.GOOD}


@pytest.mark.parametrize("name", chat_sweep.STYLES)
def test_rows_have_the_tokens_of_apply_chat_template(name, tmp_path):
    owner = chat_sweep.save_template(style := chat_sweep.STYLES[name], tmp_path / "model")
    assert not wrong_among(20, name, style, tmp_path / "model", owner, tmp_path)


@pytest.mark.hub
def test_rows_have_the_tokens_of_smolvlms_processor(tmp_path):
    style = chat_sweep.REAL[name := "HuggingFaceTB/SmolVLM-256M-Instruct"]
    assert not wrong_among(20, name, style, *chat_sweep.real_owner(name, style), tmp_path)
