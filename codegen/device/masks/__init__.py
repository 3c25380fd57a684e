"""Masks. Each is a class with the methods of `band.FullMask`, and roles know of a mask only through those."""
