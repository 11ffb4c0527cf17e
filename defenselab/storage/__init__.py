"""Atomic files, content hashes, the result cache, model files and run directories."""
