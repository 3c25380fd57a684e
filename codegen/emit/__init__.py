"""From a program to the text of its module, and from there to a file."""
