"""Choosing cases, checking them, and turning failures into findings. See docs/code.md."""
