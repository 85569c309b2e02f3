import pytest
import torch
from support import save

import ptq_cli
from ptq_cli import Recipe


@pytest.fixture
def own(tmp_path):
    """Quantizes a module of the test's own, and gives the document, the original and the result."""

    def run(build, inputs, **keys):
        torch.manual_seed(0)
        source = save(tmp_path / "own.safetensors", (model := build()).state_dict())
        calibration = {"data": str(save(tmp_path / "inputs.safetensors", {"x": inputs})), "samples": len(inputs)}
        recipe = Recipe(calibration=calibration, **keys)
        document = ptq_cli.quantize(source, tmp_path / "out", recipe, model_factory=build, force=True, device="cpu")
        return document, model.requires_grad_(False), ptq_cli.load(tmp_path / "out", build()).requires_grad_(False)

    return run
