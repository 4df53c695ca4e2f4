"""Loads and launches machine code, on the host's cores or on a GPU, and calls the vendors' libraries."""

FIRST_MADE_UP_ADDRESS = 1 << 60
"""No array lies here or beyond, on any device."""
