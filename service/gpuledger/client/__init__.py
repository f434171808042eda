"""REST clients: blocking for the command line, asynchronous for the agent, and the public one."""
