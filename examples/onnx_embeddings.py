"""An embedding model at 8 bits, with a limit on what that may cost, in ONNX Runtime.

python examples/onnx_embeddings.py sentence-transformers/all-MiniLM-L6-v2 sentences.jsonl minilm
"""

import subprocess
import sys

import numpy as np
import onnxruntime
from transformers import AutoTokenizer

source, sentences, folder = sys.argv[1:]
flags = ["--scheme", "w8a8", "--target", "onnx", "--calib", sentences, "--min-cosine", "0.98"]
subprocess.run(["ptq", "quantize", source, "-o", f"{folder}-w8a8", *flags], check=True)
subprocess.run(["ptq", "export", f"{folder}-w8a8", "--to", "onnx", "-o", folder], check=True)

# With optimum installed, this is SentenceTransformer(folder, backend="onnx").encode(texts).
texts = ["How do I bake bread?", "A simple recipe for a loaf", "The train leaves at nine"]
inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="np")
session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx")
[states] = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
embeddings = (states * inputs["attention_mask"][..., None]).sum(axis=1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
print(f"Nearest to {texts[0]!r}: {texts[1 + np.argmax(embeddings[1:] @ embeddings[0])]!r}")
