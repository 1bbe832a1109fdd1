"""Pure functions from evidence to findings. Imports neither torch nor the runner."""
