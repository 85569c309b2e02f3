# Clips each block at a percentile of its magnitudes. A block of up to 500 weights keeps its largest.
scales: {strategy: percentile, percentile: 99.9}
