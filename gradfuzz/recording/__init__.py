"""The calls that a user's model makes, from an msprobe dump or `gradfuzz record`, as cases."""
