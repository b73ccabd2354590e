"""gradfuzz's speed, each figure as a ratio to a baseline measured beside it."""
