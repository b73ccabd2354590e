"""The oracle for tests that users write themselves."""
