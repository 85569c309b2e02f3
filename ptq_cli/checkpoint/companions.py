"""The files that travel with a model: tokenizer, processor, licence, custom code. They are never run."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from ptq_cli.checkpoint.checkpoint import ADAPTER_CONFIG, CONFIG, MANIFEST, RECIPE, Checkpoint
from ptq_cli.checkpoint.hub import OTHER_WEIGHTS

# hf_quant_config.json is where ModelOpt says that a model is FP8, and serving runtimes believe it.
# With an adapter's config, transformers would apply the adapter a second time.
_NEVER_COPIED = (CONFIG, MANIFEST, RECIPE, ADAPTER_CONFIG, ".git", "hf_quant_config.json")


def companion_files(checkpoint: Checkpoint) -> list[Path]:
    """Paths relative to the model's folder, without its config and its weights in any format."""
    if not checkpoint.owns_folder:
        return []
    found = []
    visited = {checkpoint.folder.resolve()}
    for parent, folders, files in os.walk(checkpoint.folder, followlinks=True):
        folders[:] = [name for name in sorted(folders) if _is_part_of_model(Path(parent, name), visited)]
        for path in (Path(parent, name) for name in files):
            relative = path.relative_to(checkpoint.folder)
            if (
                path.is_file()
                and path not in checkpoint.weight_files
                and (_is_module(path, relative) or not _is_left_behind(relative))
            ):
                found.append(relative)
    return sorted(found)


def _is_part_of_model(folder: Path, visited: set[Path]) -> bool:
    """False for hidden folders, virtual environments, link cycles and other models, such as earlier results."""
    if folder.name.startswith(".") or folder.name == "__pycache__":
        return False
    target = folder.resolve()
    if any(seen.is_relative_to(target) for seen in visited):
        return False
    visited.add(target)
    return not any((folder / marker).exists() for marker in (MANIFEST, "pyvenv.cfg", "trainer_state.json"))


def _is_module(path: Path, relative: Path) -> bool:
    """Whether it is the only copy of the weights of a module of sentence-transformers, such as 2_Dense."""
    is_inside = re.fullmatch(r"[1-9]\d*_\w+/pytorch_model\.bin", relative.as_posix()) is not None
    return is_inside and not path.with_name("model.safetensors").exists()


def _is_left_behind(relative: Path) -> bool:
    name = relative.as_posix()
    if any(fnmatch(name, pattern) for pattern in OTHER_WEIGHTS):
        return True
    # Deeper safetensors are parts of the model, such as sentence-transformers' 2_Dense.
    at_top = len(relative.parts) == 1
    return at_top and (name in _NEVER_COPIED or name.endswith((".safetensors", ".index.json")))
