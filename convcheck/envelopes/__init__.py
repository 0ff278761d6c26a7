"""How far rounding can move each output, and the allowances that follow from that."""
