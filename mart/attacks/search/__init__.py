"""One image's search: its requests to the detector, their batching, and its best iterate."""
