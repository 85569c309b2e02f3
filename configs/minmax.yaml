# The smallest scale that clips nothing. The quickest method, and the baseline for the others.
scales: {strategy: minmax}
