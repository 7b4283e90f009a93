"""The training loop, and what it needs: devices, several processes, scoring and shifts."""
