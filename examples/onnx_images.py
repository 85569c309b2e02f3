"""An image classifier with integer convolutions, in ONNX Runtime.

python examples/onnx_images.py microsoft/resnet-50 photos/ resnet cat.jpg
"""

import subprocess
import sys

import onnxruntime
from PIL import Image
from transformers import AutoConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor

source, photos, folder, photo = sys.argv[1:]
flags = ["--scheme", "w8a8-static", "--target", "onnx", "--calib", photos]
subprocess.run(["ptq", "quantize", source, "-o", f"{folder}-w8a8", *flags], check=True)
subprocess.run(["ptq", "export", f"{folder}-w8a8", "--to", "onnx", "-o", folder], check=True)

inputs = AutoImageProcessor.from_pretrained(folder)(Image.open(photo).convert("RGB"), return_tensors="np")
[logits] = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx").run(None, dict(inputs))
print(f"{photo} shows: {AutoConfig.from_pretrained(folder).id2label[int(logits.argmax())]}")
