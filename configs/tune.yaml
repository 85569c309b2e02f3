# realign, then gradient descent on each block's codes and scales. Slow. Needs --calib.
scales: {strategy: mse}
rounding: {kind: realign}
tuning: {steps: 50}
