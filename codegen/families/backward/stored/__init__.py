"""The backward that stores P and dS of a chunk of rows, which three GEMMs then read: its jobs and their loads."""
