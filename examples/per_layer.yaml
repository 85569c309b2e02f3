# ptq quantize HuggingFaceTB/SmolLM2-135M-Instruct --config examples/per_layer.yaml
method: mse
scheme: w4a16
group_size: 64
ignore: ["model.layers.0.*"]
rules: # the last match wins
  - {match: "*.mlp.*", group_size: 32}
  - {match: "*.down_proj", scheme: w8a16, granularity: channel}
