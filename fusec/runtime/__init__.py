"""Puts front ends, passes and code generators together, and runs the result on arrays."""
