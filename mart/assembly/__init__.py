"""From plain settings to the objects of a run. Mistakes are reported under their keys."""
