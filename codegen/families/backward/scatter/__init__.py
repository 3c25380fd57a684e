"""The backward over chosen keys, in which a CTA holds dQ of one token's heads and adds their dK and dV in L2."""
