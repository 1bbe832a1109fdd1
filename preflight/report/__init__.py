"""The report: its types, its file and one renderer a format. Imports neither torch nor the runner."""
