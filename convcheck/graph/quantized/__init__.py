"""Reading a quantized graph as a float one with quantizers, and making one."""
