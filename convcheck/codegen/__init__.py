"""Generating readable Python source from a graph. Each backend adds the parts that are specific to its framework."""
