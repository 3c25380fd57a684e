"""What `explain`, `diff` and `verify` show and record for a kernel's reviewer."""
