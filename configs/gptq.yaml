# Error feedback: later columns make up for the rounding of earlier ones. Needs --calib.
scales: {strategy: mse}
rounding: {kind: gptq}
