"""The commands linattn-check and linattn-bench."""
