# 4-bit weights, with 8 bits for the MLP output projections (down_proj).
method: mse
scheme: w4a16
rules:
  - {match: "*.down_proj", scheme: w8a16}
