"""The rules behind `decide`, one module per subject."""
