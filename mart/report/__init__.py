"""From run folders to a page, a terminal summary and comparison tables."""
