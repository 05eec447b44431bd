"""Device code. Each file's launcher is in the folder above."""
