"""What is kept of each job on disk: `recorder` writes it, and `store` reads it."""
