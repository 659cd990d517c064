"""Read data in the forms in which Python users hold it."""
