"""Each library's models behind the `Detector` protocol, and what those adapters share."""
