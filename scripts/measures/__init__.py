"""The measurements that mart's own command can't make. The jobs of `scripts.figures` run them.

Each is a command that writes its figures to `figures.json` in the folder `--output`.
"""
