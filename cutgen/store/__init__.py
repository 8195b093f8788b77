"""Reads and writes the JSON files that a tune, a sweep and a verification leave behind."""
