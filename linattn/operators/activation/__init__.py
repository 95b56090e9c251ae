"""Gates and activations, element by element."""
