# Clips where the quantized histogram is closest to the original, by KL divergence. Integer schemes only.
scales: {strategy: kl, bins: 1001}
