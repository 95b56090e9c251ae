"""The commands linattn-check, linattn-generate and linattn-bench."""
