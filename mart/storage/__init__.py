"""What mart reads from and writes to the disk: files, checkpoints and hashes."""
