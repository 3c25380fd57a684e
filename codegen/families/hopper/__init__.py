"""The rules and templates that both Hopper families share."""
