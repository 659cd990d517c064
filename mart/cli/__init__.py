"""From the command line to a `Job`, and from a job to its processes."""
