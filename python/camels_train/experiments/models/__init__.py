"""The encoders, and the classifier that is built on one."""
