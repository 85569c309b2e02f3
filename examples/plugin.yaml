# Needs --plugin examples/plugin.py
scheme: w4a16
scales: {strategy: mean_of_largest, count: 3}
