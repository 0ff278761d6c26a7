"""Writing a graph as Python source that a person would want to read. Backends bring the dialects."""
