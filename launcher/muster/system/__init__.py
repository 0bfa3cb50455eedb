"""What muster asks of Linux and asyncio, with no knowledge of jobs."""
