"""Threat models: what an attack may change, and the check that it changed no more."""
