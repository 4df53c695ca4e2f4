"""Three ways in, one Graph: einsum subscripts, traced functions and the comprehension language."""
