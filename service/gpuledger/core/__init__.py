"""Events, state, decisions and placement. Pure: time and ids come in as arguments."""
