"""Running on a Ray cluster, whose nodes have convcheck installed and share no files with this machine."""
