"""No runtime in particular."""
