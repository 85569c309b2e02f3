import functools

import pytest
from support import tiny_model

from ptq_cli.data.load import load_dataset
from ptq_cli.data.reader import Reader
from ptq_cli.data.samples import Request

shared_model = functools.cache(tiny_model)


@pytest.fixture
def load(tmp_path, tiny):
    def dataset(name, content=None, family="llama", samples=100, seq_len=16, seed=0, column=None, folder=None, **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = str(tmp_path / name) if (tmp_path / name).exists() else name
        reader = Reader(shared_model(family), folder or tiny(family), trusts_remote=False)
        return load_dataset(Request(data, samples, seq_len, seed, column, **keys), reader)

    return dataset
