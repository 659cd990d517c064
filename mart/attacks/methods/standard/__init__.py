"""`standard`, the attack whose figures are meant to be quoted. Start reading in `attack.py`."""
