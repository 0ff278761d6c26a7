"""Backends and accelerators: each builds something that runs from a graph."""
