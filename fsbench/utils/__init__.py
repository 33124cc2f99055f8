"""Errors, the console, the file system and random streams."""
