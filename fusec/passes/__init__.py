"""Pure functions from one IR to the same or the next."""
