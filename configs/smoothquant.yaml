# Moves outlying activation channels into the weights, then searches scales. Needs --calib.
transforms: [{kind: smooth, strength: auto}]
scales: {strategy: mse}
