"""Public: saved scripts import these from here."""

from gradfuzz.model.calling import resolve, taking

__all__ = ["resolve", "taking"]
