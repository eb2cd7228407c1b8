"""Attribution of layers to nodes, and the score."""
