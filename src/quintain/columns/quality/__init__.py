"""`quality`: the Gopher, FineWeb and C4 rules, and the kernels that measure text for them."""
