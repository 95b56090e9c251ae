"""What users call: `run`, `record`, arrays, and the state classes with their files."""
