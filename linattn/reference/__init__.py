"""The maths of every op in plain float64 NumPy. Device results are checked against these."""
