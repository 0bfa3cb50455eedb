"""The two ends of a driven job, and the road between them."""
