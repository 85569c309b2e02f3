#!/usr/bin/env bash
# Quantizes a chat model to GGUF and asks it a question in Ollama, whose server must be running.
#
#     examples/ollama.sh MODEL NAME [FLAGS OF ptq quantize, such as --calib train.txt]
set -euo pipefail
model=$1 name=$2
shift 2

ptq quantize "$model" --scheme Q4_K_M -o "$name.gguf" "$@"
# Ollama picks its prompt format by the file's chat template.
echo "FROM ./$name.gguf" > "$name.Modelfile"
ollama create "$name" --file "$name.Modelfile"
ollama run "$name" "What is the capital of France?" < /dev/null
