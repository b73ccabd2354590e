"""What gradfuzz claims of a target. Each file holds one claim, which is also a pytest test."""
