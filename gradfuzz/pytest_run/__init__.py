"""A run under pytest: the collected tests choose what the loop does, and then report on it."""
