"""An opened model: its translation to the graph, its samples and its reference outputs."""
