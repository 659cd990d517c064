"""Input transforms, and a detector behind one."""
