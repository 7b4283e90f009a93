"""`camels serve`: a run behind FastAPI and uvicorn."""
