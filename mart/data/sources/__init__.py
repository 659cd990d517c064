"""Where data comes from, if not from the user: a download, or synthetic scenes."""
