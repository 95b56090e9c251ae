"""The RMS norm."""
