"""The frontends. Each recognises one kind of model, runs it in its framework, and translates it to the graph."""
