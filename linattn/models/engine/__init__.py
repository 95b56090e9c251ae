"""Generation: one loop for a single prompt and for many, with prefix reuse and speculation."""
