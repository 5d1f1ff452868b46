"""What to label next, what is new, what is wrong, and whether a lesson did harm."""
