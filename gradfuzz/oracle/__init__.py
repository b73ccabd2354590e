"""The oracle: a float64 reference, a derived bound per element, and the comparison."""
