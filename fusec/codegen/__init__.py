"""Readers of Lanes, which decide nothing, and the tables of targets."""
