"""From text and chat messages to tokens, and back."""
