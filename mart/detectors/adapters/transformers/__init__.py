"""The detectors of Hugging Face's transformers."""
