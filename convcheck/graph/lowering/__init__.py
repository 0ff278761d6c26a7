"""Rewrites of operators into simpler ones. `convcheck.graph.lower` chooses among them."""
