"""Where ptq keeps what it could make again."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("ptq", appauthor=False)
