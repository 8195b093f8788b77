"""Shows a run's results: as tables, JSON, CSV and one HTML page."""
