"""A call inside JAX: under its compiler, its derivatives and its batching."""
