"""What runs inside other programs' interpreters, to bring their launches to muster. Standard library only."""
