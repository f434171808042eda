"""The dashboard: read-only pages, made whole on the server. A little script keeps them fresh."""
