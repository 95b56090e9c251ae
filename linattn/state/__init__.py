"""What layers keep between calls, and the files it is saved in."""
