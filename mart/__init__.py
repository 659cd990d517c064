"""Find out how an object detector holds up under attack."""

__version__ = "0.1.0"
