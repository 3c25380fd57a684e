"""From what a user names to the module that serves it."""
