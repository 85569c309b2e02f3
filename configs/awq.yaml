# Enlarges the weights of the input channels that matter most, then searches scales. Needs --calib.
transforms: [{kind: equalize, strength: auto}]
scales: {strategy: mse}
