"""A spec as users write it: its keys, how a file is read, and what is said of a wrong one."""
