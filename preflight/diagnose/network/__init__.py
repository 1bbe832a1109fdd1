"""Which nodes can reach which, at the addresses that the backend will use."""
