"""What Blackwell's backward families share: the placing of their TMEM regions, and the weighing of a line of scores."""
