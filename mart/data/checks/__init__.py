"""Find what is wrong with a data set before a run reads it."""
