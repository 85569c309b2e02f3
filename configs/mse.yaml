# Searches each block's scale for the least weight error. Needs no data.
scales: {strategy: mse}
