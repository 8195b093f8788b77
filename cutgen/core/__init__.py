"""Holds the values that every other package shares: errors, chips, types, Specs and the table of options."""
