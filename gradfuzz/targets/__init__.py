"""What is under test. It always runs in a worker process that can be replaced."""
