"""Naming the mistakes in a user's port, from its graph and the source's. docs/ports.md describes the method."""
