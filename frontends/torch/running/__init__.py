"""How a module is run and fed: in eval mode, in exact float32, with shared draws, and on torch tensors."""
