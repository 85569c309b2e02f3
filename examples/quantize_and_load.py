"""Quantize from Python, find the worst layer, and generate text with the result.

python examples/quantize_and_load.py HuggingFaceTB/SmolLM2-135M-Instruct smol-w4a16
"""

import sys

import torch

import ptq_cli

source, output = sys.argv[1:]

recipe = ptq_cli.Recipe(scheme="w4a16", group_size=64, ignore=["model.layers.0.*"])
result = ptq_cli.quantize(source, output, recipe)
print(f"{result['summary']['bits_per_weight']:.2f} bits per weight")

layers = {name: record for name, record in ptq_cli.inspect(output)["tensors"].items() if record["quantized"]}
worst = min(layers, key=lambda name: layers[name]["sqnr_db"])
print(f"Worst layer: {worst}, {layers[worst]['sqnr_db']:.1f} dB")

model = ptq_cli.load(output)
print("Generated token ids:", model.generate(torch.tensor([[1, 5]]), max_new_tokens=5)[0].tolist())
