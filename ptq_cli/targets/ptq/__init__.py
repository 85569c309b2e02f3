"""ptq's own layout, which `ptq_cli.load` and `ptq export` read."""
