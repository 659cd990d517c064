"""Try on a few pictures what had to be guessed of a detector, and refuse a wrong guess."""
