# realign, then tunes all scales and norms against the original's outputs. The best, and holds the whole model.
scales: {strategy: mse}
rounding: {kind: realign, refinements: 3, row_blocks: 16}
distillation: {epochs: 1}
