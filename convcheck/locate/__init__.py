"""Finding the nodes that make a check fail, proving it with a reproducer, and finding a plan that repairs it."""
