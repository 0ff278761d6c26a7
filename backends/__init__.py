"""Backends and accelerators, each of which builds a runnable model from a graph."""
