"""The three IRs (Graph, Nest, Lanes) and the vocabulary that they share."""
