# Stores each scale in a few bits under one maximum per group, and searches both.
scales:
  strategy: adaptive
  format: coded # a named --target gets the same scales, expanded
  scale_bits: 4
  norm: 3.5
  points: 49 # shrink factors for the maximum
