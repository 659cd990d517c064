"""`standard_patch`: one picture on every object of some classes, and its controls."""
