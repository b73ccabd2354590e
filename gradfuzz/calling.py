"""Public: saved scripts import `resolve` from here."""

from gradfuzz.model.calling import resolve

__all__ = ["resolve"]
