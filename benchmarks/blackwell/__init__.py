"""The report that an owner of a Blackwell GPU can make: every kernel verified, and timed beside the peers."""
