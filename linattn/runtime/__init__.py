"""Turns an op's graph of launches into work on a device."""
