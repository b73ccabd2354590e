"""A run: its settings, the loop that pytest and the command line both drive, and its workers."""
