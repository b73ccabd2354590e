"""Small models of common architectures, and a script that trains one for a step."""
