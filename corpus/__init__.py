"""Stored cases and known issues. A package only so that they are installed."""
