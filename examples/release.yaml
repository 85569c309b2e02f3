# A recipe with gates: if one fails, ptq exits with 1 and writes no release. The data lies beside this file.
scheme: w4a16
target: vllm
calibration: {data: calibration.txt}
gates:
  max_kl: 0.15
  data: held-out.txt
  samples: 32
  min_coverage: 50%
  no_fallbacks: true
