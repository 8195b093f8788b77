"""Turns source text into an Artifact. Nothing here knows any kernel."""
