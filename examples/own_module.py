"""Calibrate, quantize and evaluate a module of your own, in a new folder.

python examples/own_module.py work

On the command line the same module is `--model-factory examples/own_module.py:Denoiser`.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import ptq_cli


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(3))

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            signal = signal + block(signal)
        return signal


if __name__ == "__main__":
    work = Path(sys.argv[1])
    work.mkdir()
    source, calibration, held_out = (work / f"{name}.safetensors" for name in ("denoiser", "calibration", "held-out"))
    save_file(Denoiser().state_dict(), source)
    for data in (calibration, held_out):
        save_file({"signal": torch.randn(128, 64)}, data)

    recipe = ptq_cli.Recipe(scheme="w8a8-static", calibration={"data": str(calibration)})
    ptq_cli.quantize(source, work / "int8", recipe, model_factory=Denoiser)
    figures = ptq_cli.evaluate(work / "int8", source, held_out, model_factory=Denoiser)
    print(f"Output SQNR: {figures['sqnr_db']:.1f} dB")
