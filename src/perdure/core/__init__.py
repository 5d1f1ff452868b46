"""A model's state, which never changes in place, and the changes that give the next one."""
