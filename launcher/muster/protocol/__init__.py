"""What muster's processes say to each other, and the connections that carry it."""
