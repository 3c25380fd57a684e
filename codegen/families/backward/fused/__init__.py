"""The backward in which a CTA holds dK and dV of a key tile, and adds to dQ in L2: its jobs and their loads."""
