"""K-means as functions on tensors. Nothing here knows Lightning."""
