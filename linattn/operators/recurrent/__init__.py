"""The three layers that keep a `RecurrentState`, and what that state can do on the device."""
