"""The harness behind `linattn-check`.

`cases` says what to run and `variants` on which forms of a device. `trial` runs one case inside the
guards of `guards`, and `trace` finds the stage at fault. `worker` does that in a process of its own,
which `supervisor` watches, so that a driver can crash or hang. `report` prints the outcome.
"""
