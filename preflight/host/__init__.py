"""Facts about one machine. Nothing here judges them."""
