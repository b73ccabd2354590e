"""What is kept on disk: case files, known issues and summaries. Each carries a format version."""
