"""What gradfuzz claims of a target, as pytest tests."""
