"""The REST client: blocking for the command line, asynchronous for the agent."""
