# Half-quadratic quantization: fits scales and zero points to the bulk of each block.
asymmetric: true
scales:
  strategy: hqq
  zero_point: real # a named --target gets whole ones
