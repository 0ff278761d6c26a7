"""The ways to write an operator with simpler ones. `convcheck.graph.lower` chooses among them."""
