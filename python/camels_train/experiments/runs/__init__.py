"""One run from start to finish, and what it leaves on disk."""
