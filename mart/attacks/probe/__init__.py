"""Find out whether a detector is random or hides its gradient, and adapt to that."""
