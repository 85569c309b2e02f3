# Fits each layer to the original model's output, then rounds with error feedback. The default with --calib.
scales: {strategy: mse}
rounding: {kind: realign}
