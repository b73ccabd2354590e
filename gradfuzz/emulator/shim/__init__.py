"""The C libraries that stand in for CANN's, and the code that builds them."""
