"""The attacks themselves, one to a file or folder."""
