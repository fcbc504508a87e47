"""What was found and what became of it: as data, as text and as a dump."""
