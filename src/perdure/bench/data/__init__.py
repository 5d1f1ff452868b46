"""Data sets: how they are held, how they lie on disk, and where they come from."""
