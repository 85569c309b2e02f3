# The smallest scale that clips nothing. The baseline for the others.
scales: {strategy: minmax}
