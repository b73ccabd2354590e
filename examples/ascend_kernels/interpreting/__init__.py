"""What Triton's interpreter needs to run a kernel as a compiler would. See ../interpreter.py."""
