"""The backward over chosen keys: rows of K and V are gathered, and their gradients are added to sums in L2."""
