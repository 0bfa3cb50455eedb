"""What is kept of each job on disk: `recorder` writes it, `store` reads it, and `runs` joins a job's records."""
