"""The side of a job that faces the user: the screen, the keyboard, signals, and the record."""
