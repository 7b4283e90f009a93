"""`camels fit` beside its rivals, on text, tables and images. See docs/fit-results.md."""
