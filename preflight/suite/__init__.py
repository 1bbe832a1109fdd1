"""An ordinary run: the layers in order, and then the nodes' speeds."""
