# 4-bit weights in groups of 128 or fewer, checked against what vLLM loads.
method: mse
scheme: w4a16
target: vllm
