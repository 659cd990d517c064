"""What a test keeps in its run folder: the journal, attacked images and examples."""
