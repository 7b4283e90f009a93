"""What runs of every kind keep on disk, and the one way in which they change it."""
