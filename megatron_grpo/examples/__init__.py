"""The tools, agents and rewards that the shipped configs name. Copy one to start your own."""
